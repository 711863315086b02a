"""Class directories, and the generated validation split."""

import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from data_sets import read_all_files, save_json, write_class_directories, write_noise_image
from hypothesis import given
from hypothesis import strategies as st
from runs import STORED

import coatformer
from coatformer.data.description import DataSet, Sample, count_classes
from coatformer.data.loading import list_input_paths, read_data_set, read_evaluation_set
from coatformer.data.split import hold_out_validation
from coatformer.errors import UsageError
from coatformer.weights.store import open_model


def test_classes_come_from_the_training_split():
    write_class_directories("d/train", ["ant", "bee", "cat"])
    write_class_directories("d/val", ["cat"])
    data = read_data_set("d")
    assert (data.labels.names, count_classes(data.val), data.problems) == (["ant", "bee", "cat"], {"cat": 5}, [])
    write_class_directories("d/val", ["zebra"])
    with pytest.raises(UsageError, match=r"'zebra'.*no training images"):
        read_data_set("d").refuse_problems()


def test_hidden_and_system_files_are_skipped():
    root = write_class_directories("d")
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/.ipynb_checkpoints/a.png"):
        write_noise_image(root / name)
    for name in ("cat/._a.jpg", ".DS_Store", "dog/Thumbs.db", "LICENSE.txt", "dog/notes.json"):
        (root / name).write_text("x")
    (root / "empty").mkdir()
    (root / "dog" / "loop").symlink_to(root.resolve())
    data = read_data_set(root)
    assert (data.labels.names, len(data.train + data.val), data.problems) == (["cat", "dog"], 10, [])


@pytest.mark.parametrize(
    ("train", "val"),
    [("Train", "valid"), ("training", "Validation"), ("x/seg_train/seg_train", "x/seg_val"), ("TrainSet", "valset")],
)
def test_suffixes_split_names_and_unicode_forms(train, val):
    for split, form in ((train, "NFC"), (val, "NFD")):
        for name in ("crème brûlée", "猫"):
            for suffix in ("JPG", "jpeg", "tif", "webp", "bmp", "avif"):
                write_noise_image(Path("my données", split, unicodedata.normalize(form, name), f"a b.{suffix}"))
    data = read_data_set("my données")
    assert count_classes(data.train) == count_classes(data.val) == {"crème brûlée": 6, "猫": 6}
    assert not data.problems


@pytest.mark.parametrize("names", [["bus", "train"], ["negative_test", "positive_test"], ["face", "mask"]])
def test_class_may_have_the_name_of_a_split_or_mask_directory(names):
    assert read_data_set(write_class_directories("d", names)).labels.names == names


@pytest.mark.parametrize(
    "directories",
    [
        ["first/cat", "first/dog", "second/cat", "second/dog"],
        ["cat", "dog", "copy/cat", "copy/dog"],
        ["data/train/cat", "data/val/cat", "samples"],
        ["images", "outlines"],
    ],
)
def test_ambiguous_directories_are_rejected(directories):
    with pytest.raises(UsageError, match=r"unclear whether|no labels"):
        read_data_set(write_class_directories("d", directories))


def test_check_reports_all_unreadable_images(cli):
    root = write_class_directories("d")
    (root / "cat" / "empty.jpg").touch()
    cut = write_noise_image(root / "dog" / "cut.jpg", (200, 200))
    cut.write_bytes(cut.read_bytes()[:2000])
    before = read_all_files(root)
    for command in (["check", root], ["train", "classify_coatformer_n", "--data", root]):
        status, _, error = cli(*command)
        assert status == 2
        assert "cat/empty.jpg: the file is empty" in error
        assert "dog/cut.jpg" in error
    assert read_all_files(root) == before
    assert [path.name for path in Path("work_dirs").rglob("*.*")] == ["d.jpg"]


@pytest.mark.parametrize("inside", ["", "train", "val", "anything"])
def test_generated_split_is_stratified_and_independent_of_the_path(inside):
    write_class_directories(Path("d", inside), ["cat"], 20)
    write_class_directories(Path("d", inside), ["dog"], 5)
    write_class_directories(Path("d", inside), ["yak"], 1)
    data = read_data_set("d")
    assert count_classes(data.val) == {"cat": 4, "dog": 1}
    assert count_classes(data.train) == {"cat": 16, "dog": 4, "yak": 1}
    shutil.move("d", "moved")
    scored = read_evaluation_set("moved", "classification", data.labels, data.split)
    assert [scored.get_relative_name(sample.path) for sample in scored.val] == [
        data.get_relative_name(sample.path) for sample in data.val
    ]


def get_validation_names(data):
    return {data.get_relative_name(sample.path) for sample in data.val}


def test_evaluation_excludes_training_images():
    data = read_data_set(write_class_directories("d", count=25))
    write_noise_image("d/cat/new.png")
    data.train[0].path.unlink()
    scored = read_evaluation_set("d", "classification", data.labels, data.split)
    assert get_validation_names(scored) == get_validation_names(data) | {"cat/new.png"}
    assert "Left out: 39 images that the model was trained on." in scored.notes
    for sample in scored.val:
        sample.path.unlink()
    with pytest.raises(UsageError, match="trained on all of these images"):
        read_evaluation_set("d", "classification", data.labels, data.split).refuse_problems()


def as_version_1(split):
    return {key: value for key, value in split.items() if key not in ("version", "trained")}


def test_partial_split_record_rejects_a_changed_directory():
    data = read_data_set(write_class_directories("d", count=25))
    assert get_validation_names(
        read_evaluation_set("d", "classification", data.labels, as_version_1(data.split))
    ) == get_validation_names(data)
    write_noise_image("d/cat/new.png")
    with pytest.raises(UsageError, match="trained on some of these images"):
        read_evaluation_set("d", "classification", data.labels, as_version_1(data.split)).refuse_problems()


@pytest.mark.parametrize(("count", "held_out_count"), [(2, 8), (7, 28)])
def test_validation_fraction_holds_with_rare_classes(count, held_out_count):
    samples = [Sample(Path(), [str(i % 20)], digest=str(i)) for i in range(20 * count)]
    hold_out_validation(data := DataSet(Path(), "classification", train=samples))
    assert (len(data.val), len(count_classes(data.train))) == (held_out_count, 20)


def test_version_1_split_is_reproduced():
    write_class_directories("d", "abcdef", 2)
    old = DataSet(Path("d").resolve(), "classification", train=(new := read_data_set("d")).train + new.val)
    hold_out_validation(old, dict(seed=0, fraction=0.2))
    resumed = read_data_set("d", split=as_version_1(old.split))
    assert (len(new.val), len(old.val)) == (3, 6)
    assert (get_validation_names(resumed), resumed.split) == (get_validation_names(old), as_version_1(old.split))
    write_noise_image("d/a/new.png")
    assert read_data_set("d", split=resumed.split).split != resumed.split


def test_stored_split_record_is_recognized():
    split = open_model(STORED / "run" / "epoch_1.pth").spec.split
    assert "version" not in split and read_data_set(STORED / "data", split=split).split == split


def test_empty_directory_is_not_a_class():
    write_class_directories("d/train", ["ant", "bee", "cat"])
    write_class_directories("d/val", ["ant", "cat"])
    Path("d/val/bee").mkdir()
    Path("d/val/yak").mkdir()
    assert read_data_set("d").notes == [
        "Not classes, because they hold no images: yak.",
        "Read class directories. Of 25 image files, "
        "that covers 25 images, in train/ant, train/bee, train/cat and 2 more.",
        "These classes have no validation images: bee.",
    ]


def test_empty_training_directory_is_an_error():
    write_class_directories("d/val")
    Path("d/train/cat").mkdir(parents=True)
    assert read_data_set("d").problems[0].startswith("train: it holds no labeled images")


@pytest.mark.parametrize("out", ["results", "cat", ""])
def test_recorded_outputs_are_skipped(out):
    before = read_data_set(write_class_directories("d"))
    write_noise_image(Path("d", out, "pictures/cat/0.png.jpg"))
    save_json(Path("d", out, ".written.json"), ["pictures/cat/0.png.jpg", "predictions.json"])
    assert read_data_set("d") == before and len(list_input_paths("d")) == 10


def test_broken_links_are_reported():
    write_class_directories("d")
    for name in ("d/cat/self.png", "d/yak", "d/labels.csv", "d/x.json", "loop"):
        Path(name).symlink_to(Path(name).name)
    data = read_data_set("d")
    assert [problem.split(":")[0] for problem in data.problems] == ["cat/self.png"]
    assert all(name in data.notes[0] for name in ("yak", "labels.csv", "x.json"))
    with pytest.raises(UsageError, match="loop is a broken link"):
        read_data_set("loop")


@pytest.mark.slow
def test_reading_imports_no_deep_learning_library():
    stub = f"types.SimpleNamespace(__path__={list(coatformer.__path__)}, __version__='0', __spec__=None)"
    code = f"import sys, types; sys.modules['coatformer'] = {stub}; import coatformer.data.loading; print(*sys.modules)"
    assert not {"torch", "timm"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_data_set_too_small_to_split_is_rejected():
    with pytest.raises(UsageError, match="no image can be held out"):
        read_data_set(write_class_directories("d", count=1)).refuse_problems()


def test_test_split_is_not_trained_on():
    write_class_directories("d/train")
    write_class_directories("d/test")
    data = read_data_set("d")
    assert all("train" in data.get_relative_name(sample.path) for sample in data.train + data.val)
    assert "Not used (the test split): 10 image files" in data.notes[1]
    for split, directory in ((data.split, "train"), (None, "test")):
        scored = read_evaluation_set("d", "classification", data.labels, split)
        assert {sample.path.parts[-3] for sample in scored.val} == {directory}


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 12)), min_size=1, max_size=60), st.randoms())
def test_generated_split_is_order_independent_and_keeps_copies_together(entries, random):
    samples = [Sample(Path(f"{i}.png"), [name], digest=f"{name}{content}") for i, (name, content) in enumerate(entries)]
    first, second = (
        DataSet(Path(), "classification", train=s) for s in (samples, random.sample(samples, len(samples)))
    )
    hold_out_validation(first)
    hold_out_validation(second)
    assert {sample.path for sample in first.val} == {sample.path for sample in second.val}
    assert len(first.train) + len(first.val) == len(samples)
    assert count_classes(first.train).keys() == count_classes(samples).keys()
    assert not {sample.digest for sample in first.train} & {sample.digest for sample in first.val}


@pytest.mark.slow
def test_flowers_data_set(shared):
    data = read_data_set(shared / "flowers")
    assert (len(data.labels.names), len(data.train) + len(data.val), data.problems) == (5, 3670, [])
