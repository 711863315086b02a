"""Every file is accounted for, sources that disagree are an error, and no training image is in validation."""

import json
import shutil
from pathlib import Path

import pytest
from data_sets import (
    build_stripes,
    save_json,
    save_mask,
    write_class_directories,
    write_mask_directories,
    write_noise_image,
)
from label_writers import (
    DETECTION_FORMATS,
    build_coco,
    build_scenes,
    find_note,
    get_scenes,
    write_detection_labels,
    write_text,
)
from PIL import Image

from coatformer.data.description import Pixels, count_classes
from coatformer.data.loading import list_input_paths, read_data_set, read_evaluation_set
from coatformer.errors import UsageError


def write_any_format(label_format, directory, count=4):
    if label_format == "masks":
        write_mask_directories(directory, count=count)
    elif label_format == "directories":
        write_class_directories(directory, count=count // 2)
    else:
        write_detection_labels(label_format, directory, build_scenes(count))


def write_table(header, rows):
    for i in range(len(rows)):
        write_noise_image(f"d/train/{i}.jpg", (8, 8))
    write_text("d/labels.csv", "\n".join([header, *(f"{i}.jpg,{row}" for i, row in enumerate(rows))]))


def get_stems(samples):
    return sorted(int(sample.path.stem) for sample in samples)


@pytest.mark.parametrize("label_format", ["coco", "voc", "labelme"])
def test_unused_images_are_counted_by_reason(label_format):
    write_detection_labels(label_format, "d/train", build_scenes(4))
    write_detection_labels(label_format, "d/test", build_scenes(2))
    for name in "abc":
        write_noise_image(f"d/train/{name}.jpg")
    data = read_data_set("d")
    assert "Of 9 image files, that covers 4 images, in train." in find_note(data, "Read ")
    assert find_note(data, "(no labels)").endswith("3 image files (train/a.jpg, train/b.jpg, train/c.jpg).")
    assert find_note(data, "(the test split)").endswith("2 image files (test/0.jpg, test/1.jpg).")


@pytest.mark.parametrize("label_format", [*DETECTION_FORMATS, "masks", "directories"])
@pytest.mark.parametrize(("names", "val"), [(["eval"], "eval"), (["dev"], "dev"), (["val", "eval"], "val")])
def test_eval_and_dev_are_validation_splits_unless_there_is_another(label_format, names, val):
    for name in ("train", *names):
        write_any_format(label_format, f"d/{name}")
    data = read_data_set("d")
    assert (data.problems, [data.get_relative_name(sample.path).split("/")[0] for sample in data.val]) == (
        [],
        [val] * 4,
    )


@pytest.mark.parametrize("label_format", [*DETECTION_FORMATS, "masks"])
def test_scene_with_a_split_word_in_its_name_is_not_a_split(label_format):
    for name in ("airport", "train_station", "test_track"):
        write_any_format(label_format, f"d/{name}")
    data = read_data_set("d")
    assert (len(data.train + data.val), data.problems) == (12, [])


@pytest.mark.parametrize("label_format", ["coco", "yolo", "masks", "directories"])
def test_labeled_images_outside_the_splits_are_an_error(label_format):
    for name in ("train", "holdout"):
        write_any_format(label_format, f"d/{name}")
    assert "4 labeled images in no split (holdout/" in read_data_set("d").problems[0]


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("phase", ["train", "val", "test"]), ("set", ["Training", "dev", "test"]), ("x", ["train", "eval", "test-dev"])],
)
def test_split_column_is_found_by_its_values(heading, cells):
    write_table(f"image,label,{heading}", [f"{label},{cell}" for cell in cells for label in "ab"])
    data = read_data_set("d")
    assert (get_stems(data.train), get_stems(data.val), data.problems) == ([0, 1], [2, 3], [])
    assert f"(images in 'image', classes in 'label', splits in '{heading}')" in find_note(data, "Read labels.csv")


def test_label_source_selects_columns_and_is_recorded_for_evaluation():
    write_table(
        "image,disease,is_male,is_female", [f"{('cold', 'flu')[i % 2]},{i // 4},{1 - i // 4}" for i in range(8)]
    )
    with pytest.raises(UsageError, match=r"'disease', 'is_male', 'is_female'.*--label-source"):
        read_data_set("d")
    assert read_data_set("d", label_source="is_male,is_female").labels.names == ["is_female", "is_male"]
    data = read_data_set("d", label_source="disease")
    split = json.loads(json.dumps(data.split))
    assert data.labels.names == ["cold", "flu"]
    assert read_evaluation_set("d", "classification", data.labels, split).val == data.val
    assert read_data_set("d", split=split).split == split
    assert (
        len(
            read_evaluation_set(write_class_directories("e", ["cold", "flu"]), "classification", data.labels, split).val
        )
        == 10
    )
    with pytest.raises(UsageError, match="--label-source diseese is no file, directory or CSV column"):
        read_data_set("e", label_source="diseese")


def test_table_that_contradicts_the_class_directories_is_an_error():
    write_class_directories("d")
    rows = [f"{name}/{i}.png,{name if i else 'cat'}" for name in ("cat", "dog") for i in range(5)]
    write_text("d/labels.csv", "\n".join(["file,label", *rows]))
    with pytest.raises(UsageError, match=r"disagree: it gives dog/0\.png the class 'cat'"):
        read_data_set("d")
    for source, cat_count in (("labels.csv", 6), ("directories", 5)):
        data = read_data_set("d", label_source=source)
        assert (count_classes(data.train + data.val)["cat"], data.problems) == (cat_count, [])


@pytest.mark.parametrize(("first", "second"), [("coco", "yolo"), ("voc", "labelme")])
def test_two_formats_for_one_task_need_a_label_source(first, second):
    scenes = {first: build_scenes(), second: build_scenes(names=["bird"])}
    for label_format in scenes:
        write_detection_labels(label_format, "d", scenes[label_format])
    assert all(f"--label-source {name}" in read_data_set("d").problems[0] for name in scenes)
    assert all(get_scenes(read_data_set("d", label_source=name)) == scenes[name] for name in scenes)


@pytest.mark.parametrize(("directory", "file_name"), [("1st_manual", "{}_manual1.png"), ("labels", "{}.png")])
def test_two_mask_directories_need_a_label_source(directory, file_name):
    write_mask_directories("d", (0, 255))
    for i in range(5):
        save_mask(Path("d", directory, file_name.format(i)), build_stripes([0, 7]))
    (problem,) = read_data_set("d").problems
    assert all(word in problem for word in ("masks", directory, "--label-source"))
    for source, values in ((directory, [0, 7]), ("masks", [0, 255])):
        data = read_data_set("d", label_source=source)
        assert (data.labels.values, data.problems, len(data.train + data.val)) == (values, [], 5)


@pytest.mark.parametrize(
    ("name", "text"),
    [("labels.xlsx", ""), ("labels.json", '{"0.png": "a"}'), ("export.xml", "<annotations></annotations>")],
)
def test_unread_label_file_beside_class_directories_needs_a_label_source(name, text):
    write_text(write_class_directories("d") / name, text)
    assert name in read_data_set("d").problems[0]
    assert not read_data_set("d", label_source="directories").problems


def test_coco_files_of_one_split_are_merged_unless_they_conflict():
    scenes = build_scenes()
    write_detection_labels("coco", "d", scenes)
    Path("d/annotations.json").unlink()
    for batch, names in enumerate([["cat", "dog"], ["dog", "cat"]]):
        content = build_coco(scenes[2 * batch : 2 * batch + 2], names)
        for image in content["images"]:
            image["file_name"] = f"{image['id'] + 2 * batch}.jpg"
        save_json(f"d/batch_{batch}.json", content)
    assert get_scenes(read_data_set("d")) == scenes
    save_json("d/old.json", build_coco(old := build_scenes(names=["cat"]), ["cat"]))
    assert "batch_0.json and old.json give different objects to 0.jpg" in read_data_set("d").problems[0]
    assert get_scenes(read_data_set("d", label_source="old.json")) == old


@pytest.mark.parametrize("label_format", ["yolo", "masks"])
def test_class_name_files_that_disagree_are_an_error(label_format):
    write_any_format(label_format, "d")
    write_text("d/classes.txt", "cat\ndog\nyak\n")
    write_text("d/data.yaml", "names: [dog, cat, yak]")
    with pytest.raises(UsageError, match=r"class 0 is 'dog' in data\.yaml and 'cat' in classes\.txt"):
        read_data_set("d")
    assert read_data_set("d", label_source="data.yaml").labels.names == ["dog", "cat", "yak"]
    Path("d/data.yaml").unlink()
    write_text("d/classes.txt", "cat\n\ndog\nyak")
    with pytest.raises(UsageError, match=r"classes\.txt: line 2 is blank"):
        read_data_set("d")


def test_label_studio_notes_must_agree_with_classes_txt():
    write_any_format("yolo", "d")
    save_json("d/notes.json", dict(categories=[dict(id="1", name="cat"), dict(id="0", name="dog")]))
    with pytest.raises(UsageError, match=r"'cat' in classes\.txt and 'dog' in notes\.json"):
        read_data_set("d")


@pytest.mark.parametrize(
    ("label_format", "text", "names"), [("yolo", "nc: 2", "01"), ("masks", "names: [x, y, z]", "xyz")]
)
def test_yaml_gives_the_splits_without_names_and_for_masks(label_format, text, names):
    write_any_format(label_format, "d/a", 4)
    write_any_format(label_format, "d/b", 3)
    for path in Path("d").glob("*/classes.txt"):
        path.unlink()
    write_text("d/data.yaml", f"train: a\nval: b\n{text}")
    data = read_data_set("d")
    assert (len(data.train), len(data.val), data.labels.names, data.problems) == (4, 3, list(names), [])


def test_mostly_unlabeled_yolo_directory_needs_a_choice():
    write_detection_labels("yolo", "d", build_scenes(2))
    for i in range(2, 10):
        write_noise_image(f"d/{i}.jpg")
    assert "8 of 10 images have no label file" in read_data_set("d").problems[0]
    assert get_scenes(read_data_set("d", unlabeled_images="skip")) == build_scenes(2)
    assert get_scenes(read_data_set("d", unlabeled_images="background")) == build_scenes(2) + [[]] * 8
    assert not read_data_set("d", pixels=Pixels()).problems  # a resumed run keeps its images


@pytest.mark.parametrize("mask_name", ["{}.png", "{}_mask.png", "{}_gt.bmp"])
def test_masks_beside_their_images_are_never_inputs(mask_name):
    for name, values in (("crack", [0, 255]), ("good", [0, 0])):
        for i in range(3):
            write_noise_image(f"d/{name}/{i}.jpg", (48, 40))
            save_mask(Path("d", name, mask_name.format(i)), build_stripes(values))
    data = read_data_set("d", "classification")
    assert ({sample.path.suffix for sample in data.train + data.val}, data.problems) == ({".jpg"}, [])
    assert "6 image files" in find_note(data, "Not used (masks)")
    assert [path.suffix for path in list_input_paths("d")] == [".jpg"] * 6
    data = read_data_set("d", "segmentation")
    assert (len(data.train + data.val), data.labels.values) == (6, [0, 255])


def test_images_that_share_a_stem_are_not_masks():
    for path in list(write_class_directories("d").glob("*/*.png")):
        write_noise_image(path.with_suffix(".jpg"))
    assert sum(count_classes((data := read_data_set("d")).train + data.val).values()) == 20


@pytest.mark.parametrize("label_format", [*DETECTION_FORMATS, "masks", "directories"])
def test_copies_of_training_images_are_not_validated_or_scored(label_format):
    for name in ("train", "val"):
        write_any_format(label_format, f"d/{name}")
    first = read_data_set("d")
    shutil.copy(first.train[0].path, first.val[0].path)
    data = read_data_set("d")
    assert data.val == first.val[1:] and "1 validation image" in find_note(data, "copies of training images")
    published = {key: value for key, value in data.split.items() if key not in ("trained", "witnesses")}
    for split in (data.split, published):
        assert read_evaluation_set("d", data.task, data.labels, split).val == data.val


def test_split_record_without_hashes_reproduces_the_split_and_notes_its_limit():
    data = read_data_set(write_class_directories("d"))
    published = {key: value for key, value in data.split.items() if key not in ("trained", "witnesses")}
    assert read_evaluation_set("d", data.task, data.labels, published).val == data.val
    assert find_note(
        read_evaluation_set(write_class_directories("e"), data.task, data.labels, published), "no list of its training"
    )


@pytest.mark.parametrize("max_recorded", [0, 100])
def test_roboflow_augmentations_of_training_images_are_not_scored(monkeypatch, max_recorded):
    monkeypatch.setattr("coatformer.data.split._MAX_RECORDED_IMAGES", max_recorded)
    for name in ("train", "val"):
        write_noise_image(write_class_directories(f"d/{name}", count=17) / f"cat/photo.rf.{name}.jpg", (8, 8))
    data = read_data_set("d")
    assert len(data.val) == 34 and read_evaluation_set("d", data.task, data.labels, data.split).val == data.val


def test_validation_split_of_only_copies_is_replaced():
    shutil.copytree(write_class_directories("d/train"), "d/val")
    data = read_data_set("d")
    assert (len(data.train), len(data.val)) == (8, 2)
    assert not {sample.digest for sample in data.train} & {sample.digest for sample in data.val}


def test_copy_in_another_file_format_is_left_out_and_a_one_pixel_difference_is_not():
    write_class_directories("d/train"), write_class_directories("d/val")
    image = Image.open("d/train/cat/0.png")
    image.save("d/val/cat/copy.bmp")
    image.putpixel((0, 0), (1, 2, 3))
    image.save("d/val/cat/edited.bmp")
    data = read_data_set("d")
    assert [sample.path.name for sample in data.val if sample.path.suffix == ".bmp"] == ["edited.bmp"]
    assert read_evaluation_set("d", data.task, data.labels, data.split).val == data.val


@pytest.mark.parametrize(
    ("header", "names"), [("healthy,target spot", ["healthy", "target spot"]), ("label,is_male", ["0", "1"])]
)
def test_boolean_columns_are_one_hot_unless_one_is_the_label(header, names):
    write_table(f"image,{header}", ["0,1", "1,0"] * 2)
    assert read_data_set("d").labels.names == names


def test_table_named_labels_is_not_skipped_beside_directories():
    write_class_directories("d", ["monday", "tuesday"], 2)
    rows = [f"{day}/{i}.png,{'ab'[i]}" for day in ("monday", "tuesday") for i in range(2)]
    write_text("d/labels.csv", "\n".join(["file,animal", *rows]))
    with pytest.raises(UsageError, match=r"'animal'.*--label-source"):
        read_data_set("d")
    assert read_data_set("d", label_source="animal").labels.names == ["a", "b"]


@pytest.mark.parametrize(("heading", "values"), [("split", ("trainval", "test")), ("test", ("0", "1"))])
def test_rows_marked_as_test_are_not_used(heading, values):
    rows = [f"image,label,{heading}"]
    for index in range(12):
        write_noise_image(f"d/images/{index}.png")
        rows.append(f"{index}.png,{['cat', 'dog'][index % 2]},{values[index >= 8]}")
    write_text("d/labels.csv", "\n".join(rows))
    data = read_data_set("d")
    assert sorted(int(sample.path.stem) for sample in data.train + data.val) == list(range(8))


@pytest.mark.parametrize(("file_name", "line"), [("meta/test.txt", "{}"), ("splits.csv", "file,split\n{},test")])
def test_unread_split_file_is_a_problem_until_the_format_is_selected(file_name, line):
    write_class_directories("d/images")
    image_path = sorted(Path("d/images").glob("*/*"))[0].relative_to("d")
    write_text(f"d/{file_name}", line.format(image_path.as_posix()))
    (problem,) = read_data_set("d").problems
    assert file_name in problem and "--label-source directories" in problem
    assert read_data_set("d", label_source="directories").problems == []
