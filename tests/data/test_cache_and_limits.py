"""The cache of earlier checks, and the limits on the size of the input."""

import json
import os
from pathlib import Path

import data_sets
import pytest
from runs import read_json

from coatformer import api
from coatformer.data import cache, image_finder, inspection, listing, objects
from coatformer.data.formats import segmentation


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.fixture
def no_minimum_file_age(monkeypatch):
    monkeypatch.setattr(cache, "_MIN_FILE_AGE_NS", 0)


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "upernet"])
def test_unchanged_files_are_not_inspected_again(kind, monkeypatch, no_minimum_file_age):
    root = data_sets.write_data_set_for_recipe(kind, "d")
    work = [
        record_calls(monkeypatch, *target)
        for target in (
            (inspection, "decode_image"),
            (segmentation, "compute_mask_statistics"),
            (objects, "compute_corrections"),
        )
    ]
    before, first = data_sets.read_all_files(root), api.check(root)
    assert sum(map(len, work)) >= len(first.train + first.val)
    for calls in work:
        calls.clear()
    assert api.check(root) == first and not any(work) and data_sets.read_all_files(root) == before

    path = first.train[0].path  # damaged in place, with its size and its date as they were
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert [problem.partition(":")[0] for problem in api.check(root).problems] == [first.get_relative_name(path)]
    assert work[0] == [(path,)]


def test_cached_corrections_expire_with_the_label_file(no_minimum_file_age):
    path = data_sets.write_shapes("d") / "annotations" / "instances_train2017.json"
    content = read_json(path)
    content["annotations"][0]["segmentation"] = [[1, 1, 2, 2]]
    content["annotations"][1].update(bbox=[30, 30, 0, 0], segmentation=[])
    del content["annotations"][2]["area"]
    data_sets.save_json(path, content)
    first = api.check("d")
    assert sum("Left out" in note for note in first.notes) == 2 and api.check("d") == first
    content["annotations"][3]["bbox"] = [1, 2, 3]
    data_sets.save_json(path, content)
    assert api.check("d").problems and api.check("d").problems


def test_cache_is_saved_periodically_and_shared_by_tasks(monkeypatch, no_minimum_file_age):
    monkeypatch.setattr(cache, "_SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr(cache.Cache, "__exit__", lambda *_: None)  # as after kill -9
    api.check(data_sets.write_class_directories("d"))
    opened = record_calls(monkeypatch, inspection, "decode_image")
    assert api.check("d", "distillation").train and not opened


def test_recently_modified_file_is_not_cached(monkeypatch):
    monkeypatch.setattr(cache, "_MIN_FILE_AGE_NS", 10**12)
    api.check(data_sets.write_class_directories("d"))
    opened = record_calls(monkeypatch, inspection, "decode_image")
    api.check("d")
    assert len(opened) == 10


@pytest.mark.parametrize("cache", ["d/cache", "file/cache", "damaged"])
def test_unusable_cache_does_not_change_the_result(monkeypatch, no_minimum_file_age, cache):
    Path("file").touch()
    monkeypatch.setenv("COATFORMER_CACHE", cache)
    before, first = data_sets.read_all_files(data_sets.write_class_directories("d")), api.check("d")
    for path in Path().glob("damaged/*"):
        path.write_text('{"cut sho')
    assert api.check("d") == first and data_sets.read_all_files("d") == before


def test_same_named_images_resolve_in_linear_time(monkeypatch):
    names = [f"video_{i}/img/1.png" for i in range(40)]
    for name in names:
        data_sets.write_noise_image(Path("d", name), (8, 8))
    annotations = [dict(image_id=i, category_id=1, bbox=[1, 1, 4, 4]) for i in range(40)]
    entries = [dict(id=i, file_name=f"C:/export/{name}") for i, name in enumerate(names)]
    data_sets.save_json("d/all.json", dict(images=entries, annotations=annotations, categories=[dict(id=1, name="x")]))
    compared = record_calls(monkeypatch, image_finder, "normalize_unicode")
    data = api.check("d")
    assert not data.problems and len(data.train + data.val) == 40 and len(compared) < 10 * 40


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["_MAX_FILES", "_MAX_DIRECTORIES"])
def test_directory_tree_over_the_limit_is_rejected_early(monkeypatch, limit):
    """Two links in each of 40 directories make 2**40 paths."""
    for depth in range(40):
        Path(str(depth)).mkdir()
        Path(str(depth), "notes.json").write_text(json.dumps({}))
        for name in "ab":
            Path(str(depth), name).symlink_to(f"../{depth + 1}")
    monkeypatch.setattr(listing, limit, 200)
    with pytest.raises(api.UsageError, match="more than the limit"):
        api.check("0")
