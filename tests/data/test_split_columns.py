"""Rows and images that a column or a file reserves for testing are never trained on."""

import json
from pathlib import Path

import pytest
from data_sets import save_json, write_class_directories, write_noise_image
from label_writers import build_coco, build_scenes, write_detection_labels, write_text

from coatformer.data.loading import read_data_set


def write_table(headings, cells, name="labels.csv"):
    """Write four images for each of `cells`."""
    rows = [f"{i}.png,{'ab'[i % 2]},{cells[i // 4]}" for i in range(4 * len(cells))]
    for i in range(len(rows)):
        write_noise_image(f"d/images/{i}.png", (8, 8))
    write_text(f"d/{name}", "\n".join([f"image,label,{headings}", *rows]))


def get_groups(data):
    data.refuse_problems()
    return [{int(sample.path.stem) // 4 for sample in samples} for samples in (data.train, data.val)]


@pytest.mark.parametrize(
    ("headings", "cells", "expected"),
    [
        ("split", ["tr", "te"], [{0}, {0}]),
        ("x", ["TRN", "val", "tst"], [{0}, {1}]),
        ("is_valid", ["no", "yes"], [{0}, {1}]),
        ("is_training_image", ["1", "0"], [{0}, {1}]),
        ("train", ["TRUE", "FALSE"], [{0}, {1}]),
        ("is_val,is_test", ["0,0", "1,0", "0,1"], [{0}, {1}]),
        ("train,val,test", ["1,0,0", "0,1,0", "0,0,1"], [{0}, {1}]),
        ("is_train,is_valid", ["1,0", "0,1", "0,0"], [{0}, {1}]),
        ("test_result,usage,state", ["1,casual,VA", "0,formal,VA"], [{0, 1}, {0, 1}]),
    ],
)
def test_abbreviations_and_flags_give_the_splits(headings, cells, expected):
    write_table(headings, cells)
    train, val = get_groups(read_data_set("d"))
    assert (train, train | val) == (expected[0], expected[0] | expected[1])
    assert train == expected[1] or val <= expected[1]


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("partition", "02"), ("fold", "012"), ("set", "12"), ("split", ["fit", "holdout"]), ("valid", "110")],
)
def test_coded_split_column_is_a_problem_until_the_format_is_selected(heading, cells):
    write_table(heading, cells)
    (problem,) = read_data_set("d").problems
    assert f"labels.csv: '{heading}' seems to assign splits" in problem
    assert read_data_set("d", label_source="label").problems == [problem.replace("source csv", "source csv:label")]
    assert not read_data_set("d", label_source="csv").problems


def test_message_names_a_source_that_selects_a_column_and_ignores_the_folds():
    write_table("species,fold", ["x,0", "y,1", "y,2"])
    assert "pass --label-source csv:species to ignore it" in read_data_set("d", label_source="species").problems[0]
    data = read_data_set("d", label_source="csv:species")
    assert (data.labels.names, data.problems) == (["x", "y"], [])


@pytest.mark.parametrize(
    ("name", "text", "is_problem"),
    [
        ("test.txt", "train/a/0.png\ntrain/b/1.png", True),
        ("lists/val.txt", "0\n1", True),
        ("val.txt", "val/a/4.png 0\nval/b/5.png 1", False),
        ("val.txt", "val/a/2.png", False),
        ("train.txt", "train/a/0.png", False),
        ("test_results.json", '{"accuracy": 1, "epoch": 30, "loss": 0.2}', False),
    ],
)
def test_unread_list_that_reserves_training_images_is_a_problem_beside_a_validation_split(name, text, is_problem):
    for split, indices in {"train": (0, 1, 2, 3), "val": (2, 4, 5)}.items():
        for i in indices:
            write_noise_image(Path("d", split, "ab"[i % 2], f"{i}.png"), (8, 8))
    write_text(Path("d", name), text)
    assert [name in problem for problem in read_data_set("d").problems] == [True] * is_problem
    assert not read_data_set("d", label_source="directories").problems


def test_training_rows_in_a_test_table_are_a_problem():
    write_table("split", ["train", "test"], "test.csv")
    assert "the test split, and 'split' the training split" in read_data_set("d").problems[0]


def test_one_hot_column_named_train_is_a_class():
    write_table("x", "0")
    write_text("d/labels.csv", "image,bus,train\n0.png,1,0\n1.png,1,0\n2.png,0,1\n3.png,0,1")
    assert read_data_set("d").labels.names == ["bus", "train"]


def test_split_field_of_coco_images():
    write_detection_labels("coco", "d", scenes := build_scenes(12))
    content = build_coco(scenes, ["cat", "dog"])
    for values in (["train", "val", "test"], [0, 1, 2]):
        for image in content["images"]:
            image["split"] = values[image["id"] // 4]
        save_json("d/annotations.json", content)
        if values[0]:
            assert get_groups(read_data_set("d")) == [{0}, {1}]
    assert "annotations.json: 'split' seems to assign splits" in read_data_set("d").problems[0]


@pytest.mark.parametrize("label_format", ["csv", "coco", "directories"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list_eval_partition.txt", "1.png 2"),
        ("info.csv", "image,fold\n0.png,0\n1.png,1"),
        ("test.csv", "image\n1.png"),
        ("sets.json", json.dumps({"train": ["0"], "test": ["1"]})),
    ],
)
def test_unread_file_with_splits_is_a_problem(label_format, name, text):
    if label_format == "csv":
        write_table("x", "0")
    elif label_format == "coco":
        write_detection_labels("coco", "d", build_scenes())
    else:
        write_class_directories("d", count=2)
    write_text(Path("d", name), text, "utf-16")
    assert name in read_data_set("d").problems[0]
    assert not read_data_set("d", label_source=label_format).problems


@pytest.mark.parametrize("name", ["test", "val"])
@pytest.mark.parametrize("label_format", ["csv", "coco", "directories"])
def test_reserved_images_are_removed_from_a_list_of_all_images(label_format, name):
    if label_format == "csv":
        write_table("x", "00")
        write_text(f"d/{name}.csv", "\n".join(Path("d/labels.csv").read_text().splitlines()[:5]))
    elif label_format == "coco":
        write_detection_labels("coco", "d", scenes := build_scenes(8))
        save_json(f"d/{name}.json", build_coco(scenes[:4], ["cat", "dog"]))
    else:
        for i in range(8):
            write_noise_image(Path("d", name if i < 4 else "", "ab"[i % 2], f"{i}.png"), (8, 8))
    assert get_groups(read_data_set("d")) == [{1}, {0} if name == "val" else {1}]
