"""No score counts an image that a model's initial weights were trained on."""

import hashlib
import shutil
from pathlib import Path

import data_sets
import pytest
from PIL import Image
from runs import SHALLOW, create_plan, read_json, train_shallow_classifier

from coatformer import api
from coatformer.data.loading import read_data_set, read_evaluation_set
from coatformer.data.split import build_split_record


def get_digests(samples):
    return {sample.digest for sample in samples}


def remove_hashes(split):
    return {key: value for key, value in split.items() if key not in ("trained", "witnesses")}


def copy_with_splits(source, destination, val_names):
    for path in Path(source).rglob("*.png"):
        directory = Path(destination, "val" if path.stem in val_names else "train", path.parent.name)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    return destination


@pytest.mark.parametrize("convert", [dict, remove_hashes], ids=["own", "published"])
def test_new_splits_of_the_same_images_validate_only_on_unseen_ones(convert):
    first = read_data_set(data_sets.write_class_directories("d", count=20))
    root = copy_with_splits("d", "resplit", [str(i) for i in range(12)])
    expected = get_digests(read_data_set(root).val) - get_digests(first.train)
    second = read_data_set(root, ancestors=[convert(first.split)])
    assert get_digests(second.val) == expected and 0 < len(expected) < 24
    assert get_digests(read_data_set(root, split=second.split).val) == expected  # as on resuming
    assert (
        get_digests(read_evaluation_set(root, "classification", second.labels, convert(second.split)).val) == expected
    )
    third = read_data_set("d", ancestors=[second.split])
    assert get_digests(third.val) == expected and not third.problems


@pytest.mark.parametrize("convert", [dict, remove_hashes], ids=["own", "published"])
def test_generated_split_avoids_seen_images_and_is_reproduced(convert):
    data_sets.write_class_directories("d", count=20)
    first = read_data_set(copy_with_splits("d", "explicit", ["0", "1", "2"]))
    second = read_data_set("d", ancestors=[first.split])
    assert get_digests(second.val) == get_digests(first.val) != get_digests(read_data_set("d").val)
    split = convert(second.split)
    assert get_digests(read_data_set("d", split=split).val) == get_digests(first.val)
    assert get_digests(read_evaluation_set("d", "classification", second.labels, split).val) == get_digests(first.val)


def test_run_without_an_unseen_image_is_refused():
    first = read_data_set(data_sets.write_class_directories("d"))
    first.train, first.val = first.train + first.val, []
    assert "no image is left to validate on" in read_data_set("d", ancestors=[build_split_record(first)]).problems[0]
    assert (
        "do not record which"
        in read_data_set("d", ancestors=[remove_hashes(build_split_record(first)) | {"held_out": ""}]).problems[0]
    )


@pytest.mark.slow
def test_chain_of_runs_never_scores_the_first_model_s_images():
    data_sets.write_class_directories("d", count=10)
    data_sets.write_class_directories("other", names=("cat", "dog"))
    train_shallow_classifier(epochs=1, work_dir="a")
    train_shallow_classifier(epochs=1, data="other", weights="a", work_dir="b")
    assert sum(row["count"] for row in api.evaluate("b", "d").per_class.values()) == 4
    held_out = {
        hashlib.sha256(Path("d", item["img_path"]).read_bytes()).hexdigest()[:16]
        for item in read_json("a/data/val.json")["data_list"]
    }
    root = copy_with_splits("d", "resplit", [str(i) for i in range(9)])
    plan = create_plan("classify_coatformer_n", data=root, weights="b", cfg_options=SHALLOW)
    assert set() < get_digests(plan.dataset.val) <= held_out


def test_generated_split_keeps_equal_pixels_together():
    for path in list(data_sets.write_class_directories("d", count=10).rglob("*.png")):
        Image.open(path).save(path.with_name(f"copy {path.stem}.bmp"))
    data = read_data_set("d")
    train, val = ({Image.open(sample.path).tobytes() for sample in split} for split in (data.train, data.val))
    assert train and val and train.isdisjoint(val)
    evaluated = read_evaluation_set("d", "classification", data.labels, remove_hashes(data.split))
    assert get_digests(evaluated.val) == get_digests(data.val)
