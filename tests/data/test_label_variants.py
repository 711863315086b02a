"""Variants of the label formats that tools and people write."""

import base64
import io
import json
from collections import Counter
from pathlib import Path

import numpy as np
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
    HEIGHT,
    WIDTH,
    build_coco,
    build_scenes,
    find_note,
    format_voc,
    get_scenes,
    write_detection_labels,
    write_text,
)
from PIL import Image
from pycocotools import mask as rle

from coatformer.data import objects
from coatformer.data.loading import read_data_set
from coatformer.data.masks import read_mask
from coatformer.errors import UsageError


def write_coco(name="annotations.json", image_options=None, **changes):
    write_detection_labels("coco", "d", build_scenes(names=["cat"]), image_options=image_options)
    Path("d/annotations.json").unlink()
    content = build_coco(build_scenes(names=["cat"]), ["cat"])
    for annotation in content["annotations"]:
        annotation.update(changes)
    save_json(Path("d", name), content)


def write_yolo_rows(format_row):
    """Rewrite each row of a YOLO data set as `format_row(x, y, width, height)`."""
    write_detection_labels("yolo", "d", build_scenes())
    for path in Path("d").glob("?.txt"):
        rows = [line.split() for line in path.read_text().splitlines()]
        write_text(path, "\n".join(" ".join(map(str, [row[0], *format_row(*map(float, row[1:]))])) for row in rows))


def write_labelme(shapes, **changes):
    write_detection_labels("labelme", "d", build_scenes())
    for path in Path("d").glob("*.json"):
        save_json(path, json.loads(path.read_text()) | dict(shapes=shapes, **changes))


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("get_extra", "note"),
    [
        (lambda x, y, w, h: [x, y - h / 2, x + w / 2, y + h / 2, x - w / 2, y + h / 2], "keypoints"),
        (lambda x, y, w, h: [x, y - h / 2, 2, 0, 0, 0], "keypoints"),
        (lambda *_: [7], "track ids"),
        (lambda *_: [0.83], "confidence"),
        (lambda *_: [0.83, 7], "confidences and track ids"),
    ],
)
def test_yolo_columns_after_the_box_are_left_out(get_extra, note):
    write_yolo_rows(lambda *box: [*box, *get_extra(*box)])
    data = read_data_set("d")
    assert get_scenes(data) == build_scenes() and find_note(data, note).endswith(": 8.")


@pytest.mark.parametrize("radius", [0.02, 0.1, 0.3])
@pytest.mark.parametrize("vertex_count", [3, 4, 5, 12])
def test_yolo_polygons_at_the_image_center_are_not_keypoints(radius, vertex_count):
    angles = 2 * np.pi * (np.arange(vertex_count) / vertex_count - 3 / 8)
    write_yolo_rows(lambda *_: (0.5 + radius * np.stack([np.cos(angles), np.sin(angles)], 1)).ravel().round(6))
    assert read_data_set("d").has_outlines


def test_yolo_corner_boxes_get_advice_for_yolo():
    write_yolo_rows(lambda *_: [0.1, 0.2, 0.5, 0.6])
    (problem,) = read_data_set("d").problems
    assert "[x1, y1, x2, y2]" in problem and "center's x and y" in problem and "COCO" not in problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)) + "train: *a60", "a path"),
        ("x: " + "[" * 3000 + "]" * 3000, "nest"),
    ],
    ids=["aliases", "nesting"],
)
def test_yaml_that_expands_without_bound_is_rejected(text, message):
    write_detection_labels("yolo", "d", build_scenes())
    write_text("d/data.yaml", f"names: [cat, dog]\n{text}")
    with pytest.raises(UsageError, match=rf"data\.yaml: .*{message}"):
        read_data_set("d")


def test_coco_keypoint_file_gives_its_boxes():
    write_coco("person_keypoints_default.json", keypoints=[4, 6, 2])
    data = read_data_set("d")
    assert get_scenes(data) == build_scenes(names=["cat"]) and find_note(data, "Left out keypoints")


def test_coco_polygon_of_point_pairs():
    write_coco(bbox=[4, 4, 10, 10], segmentation=[[4, 4], [14, 4], [14, 14], [4, 14]])
    assert read_data_set("d").train[0].objects[0]["segmentation"] == [[4, 4, 14, 4, 14, 14, 4, 14]]


@pytest.mark.parametrize("label_format", ["coco", "voc", "labelme"])
def test_fractional_boxes_in_a_pixel_format_are_reported(label_format):
    write_detection_labels(label_format, "d", [[("cat", [0.1, 0.2, 0.3, 0.4])]] * 3)
    assert "fractions of the image, from 0 to 1" in read_data_set("d").problems[0]


@pytest.mark.parametrize("height", [HEIGHT - 1, HEIGHT + 1])
def test_compressed_rle_of_the_wrong_length_is_reported(height):
    counts = rle.encode(np.asfortranarray(np.tri(height, WIDTH, dtype=np.uint8)))["counts"].decode()
    write_coco(segmentation=dict(size=[HEIGHT, WIDTH], counts=counts))
    assert "annotation 0 of 0.jpg: its mask's run lengths do not add up" in read_data_set("d").problems[0]


@pytest.mark.parametrize(
    ("name", "box", "is_accepted"),
    [("result.json", [2, 2, 9, 9], True), ("a.json", [2, 50, 9, 9], True), ("result.json", [50, 2, 9, 9], False)],
)
def test_stored_size_is_accepted_if_the_boxes_are_upright(name, box, is_accepted):
    write_coco(name, dict(exif=build_exif(6)), bbox=box)
    data = read_data_set("d")
    assert (not data.problems, data.train[0].size) == (is_accepted, (HEIGHT, WIDTH))
    assert not is_accepted or data.train[0].objects[0]["bbox"] == box


@pytest.mark.parametrize(("label_format", "orientation"), [("yolo", 6), *((name, 3) for name in DETECTION_FORMATS)])
def test_exif_orientation_that_the_labels_cannot_confirm_is_noted(label_format, orientation):
    write_detection_labels(label_format, "d", build_scenes(), image_options=dict(exif=build_exif(orientation)))
    assert "4 of the 4 images" in find_note(read_data_set("d"), "EXIF rotates")


def test_labelme_holes_and_grouped_boxes():
    write_labelme(
        [
            dict(label="frame", points=[[2, 2], [22, 2], [22, 22], [2, 22]]),
            dict(label="_background_", shape_type="rectangle", points=[[7, 7], [17, 17]]),
            dict(label="core", points=[[9, 9], [13, 9], [13, 13], [9, 13]]),
            dict(label="wedge", group_id=1, shape_type="rectangle", points=[[30, 4], [50, 24]]),
            dict(label="wedge", group_id=1, points=[[40, 4], [50, 24], [30, 24]]),
        ]
    )
    sample = read_data_set("d").train[0]
    assert (sample.classes, [item["area"] for item in sample.objects]) == (["frame", "core", "wedge"], [300, 16, 200])


def test_labelme_size_is_verified_before_a_mask_is_allocated():
    Image.new("1", (3, 2), 1).save(png := io.BytesIO(), "PNG")
    shape = dict(label="a", shape_type="mask", points=[[1, 1], [3, 2]], mask=base64.b64encode(png.getvalue()).decode())
    write_labelme([shape], imageWidth=10**9, imageHeight=10**9)
    assert f"0.json says {10**9}×{10**9}" in read_data_set("d").problems[0]


@pytest.mark.parametrize("label_format", ["coco", "voc", "labelme"])
def test_numbered_objects_are_an_error_unless_declared(label_format):
    scenes = [build_scenes(1, [f"cell-{i + 1}" for i in range(count)])[0] for count in (2, 3, 4, 3)]
    write_detection_labels(label_format, "d", scenes)
    assert "numbered objects of the one class 'cell'" in read_data_set("d").problems[0]
    write_text("d/classes.txt", "cell-1\ncell-2\ncell-3\ncell-4")
    assert get_scenes(read_data_set("d")) == scenes


@pytest.mark.parametrize("label_format", [*DETECTION_FORMATS, "directories"])
@pytest.mark.parametrize(
    ("names", "is_error"), [(["Car", "car"], True), (["stop sign", "stop_sign"], True), (["A", "a"], False)]
)
def test_spelling_variants_of_a_class_are_an_error(label_format, names, is_error):
    if label_format == "directories":
        write_class_directories("d/train", names[:1]), write_class_directories("d/train2", names[1:])
    else:
        write_detection_labels(label_format, "d", build_scenes(names=names))
    assert [all(repr(name) in problem for name in names) for problem in read_data_set("d").problems] == [
        True
    ] * is_error


@pytest.mark.parametrize(("label_format", "directory"), [("voc", "xml"), ("labelme", "drawn"), ("yolo", "txt")])
def test_label_file_belongs_to_the_nearest_image_of_its_name(label_format, directory):
    days = [build_scenes(2), build_scenes(4)[2:]]
    for day, scenes in enumerate(days):
        write_detection_labels(label_format, f"d/day{day}/{directory}", scenes, f"d/day{day}/images")
    assert get_scenes(read_data_set("d")) == days[0] + days[1]


@pytest.mark.parametrize(("encoding", "name"), [("GB2312", "圆形"), ("Shift_JIS", "猫"), ("ISO-8859-2", "żółw")])
def test_voc_declared_encoding(encoding, name):
    write_detection_labels("voc", "d", scenes := build_scenes(names=[name]))
    for i, scene in enumerate(scenes):
        write_text(f"d/{i}.xml", f'<?xml version="1.0" encoding="{encoding}"?>{format_voc(scene)}', encoding)
    assert get_scenes(read_data_set("d")) == scenes


def test_label_studio_csv_export():
    rows = [
        f'{i},1,"{"ab"[i % 2]}",{i},"/data/upload/1/{write_noise_image(f"d/images/x-{i}.jpg").name}",4.{i}'
        for i in range(4)
    ]
    write_text("d/export.csv", "\n".join(["annotation_id,annotator,choice,id,image,lead_time", *rows]))
    assert read_data_set("d").labels.names == ["a", "b"]


@pytest.mark.parametrize("suffix", [".tif", ".bmp", ".webp"])
def test_mask_named_after_the_whole_image_name(suffix):
    for i in range(3):
        write_noise_image(f"d/images/{i}{suffix}", (48, 40))
        save_mask(f"d/masks/{i}{suffix}.png", build_stripes([0, 1], i))
    data = read_data_set("d")
    assert [sample.mask.stem == sample.path.name for sample in data.train + data.val] == [True] * 3


def test_labelme_mask_directories_match_classes_by_name():
    names = [["_background_"], ["_background_", "disc"], ["_background_", "box", "disc"], ["_background_", "box"]]
    for i, listed in enumerate(names):
        write_noise_image(f"d/{i}_json/img.png", (48, 40)), write_noise_image(f"d/{i}_json/label_viz.png", (48, 40))
        save_mask(f"d/{i}_json/label.png", build_stripes(range(len(listed))))
        write_text(f"d/{i}_json/label_names.txt", "\n".join(listed))
    data = read_data_set("d")
    assert (data.problems, [path.name for path in sorted(s.path for s in data.train + data.val)]) == (
        [],
        ["img.png"] * 4,
    )
    for sample in data.train + data.val:
        actual = np.array(data.labels.names)[read_mask(sample.mask, data.labels, sample.mask_values)]
        assert np.array_equal(actual, build_stripes(names[int(sample.path.parent.name[0])]))


def test_invalid_yaml_does_not_affect_a_format_that_ignores_it():
    write_text(write_class_directories("d") / "data.yaml", "names: [")
    assert not read_data_set("d").problems
    write_text(write_mask_directories("e") / "data.yaml", "names: [")
    with pytest.raises(UsageError, match="not valid YAML"):
        read_data_set("e")


def test_duplicate_search_makes_a_bounded_number_of_comparisons_per_object(monkeypatch):
    calls, compute_iou = [], objects._compute_box_iou
    monkeypatch.setattr(objects, "_compute_box_iou", lambda *boxes: calls.append(1) or compute_iou(*boxes))
    boxes = [dict(bbox=[5 * (i % 50), 5 * (i // 50), 8, 8]) for i in range(2500)]
    assert objects.find_duplicates([*boxes, boxes[77]], ["a"] * 2501, (300, 300), Counter()) == {2500}
    assert len(calls) < 10 * len(boxes)
