"""YOLO, Pascal VOC and labelme give the same data set as the equivalent COCO file."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from data_sets import save_json, save_text, write_class_directories, write_mask_directories, write_noise_image
from PIL import Image
from pycocotools import mask as rle

from coatformer.data.loading import read_data_set, read_evaluation_set
from coatformer.errors import UsageError

NAMES = ["cat", "no", "猫 1"]
WIDTH, HEIGHT = 40, 30


def build_scene(index):
    """Return class ids and triangles. Image 3 has none."""
    corners = [(1 + index + 9 * i, 2.5 + i) for i in range(3 if index != 3 else 0)]
    return [(i, [x, y, x + 7, y + 1, x + 2, y + 13]) for i, (x, y) in enumerate(corners)]


def compute_corners(points):
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def format_yolo(index, with_polygons, order=NAMES):
    lines = []
    for i, points in build_scene(index):
        x1, y1, x2, y2 = compute_corners(points)
        values = points if with_polygons else [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
        fractions = [f"{value / (WIDTH, HEIGHT)[axis % 2]:.6f}" for axis, value in enumerate(values)]
        lines.append(" ".join([str(order.index(NAMES[i])), *fractions]))
    return "\r\n".join(lines)


def format_voc(index, with_polygons=False, extra=""):
    parts = [f"<filename>stale.jpg</filename><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"]
    for i, points in build_scene(index):
        box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*compute_corners(points))
        tags = [f"{axis}{n}" for n in (1, 2, 3) for axis in "xy"]
        polygon = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, points, strict=True))
        hand = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
        polygon = f"<polygon>{polygon}</polygon>" if with_polygons else ""
        parts.append(f"<object>{hand}<name>{NAMES[i]}</name><bndbox>{box}</bndbox>{polygon}{extra * (not i)}</object>")
    return f"<annotation>{''.join(parts)}</annotation>"


def format_labelme(index, with_polygons):
    shapes = [
        dict(label=NAMES[i], shape_type="polygon", points=np.reshape(points, (3, 2)).tolist())
        if with_polygons
        else dict(
            label=NAMES[i], shape_type="rectangle", points=[compute_corners(points)[2:], compute_corners(points)[:2]]
        )
        for i, points in build_scene(index)
    ]
    return dict(shapes=shapes, imagePath=f"..\\{index}.png", imageData=None, imageWidth=WIDTH, imageHeight=HEIGHT)


def write_data_set(images, labels, content, splits=("train", "val"), root="d"):
    """Images 0 to 3 in the first split and 4 and 5 in the second, with `content(index)` as their label files."""
    for index in range(6):
        names = dict(split=splits[index // 4], n=index)
        path = Path(root, images.format(**names), f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (WIDTH, HEIGHT), (40 * index, 0, 0)).save(path)
        if labels:
            (save_json if labels.endswith("json") else save_text)(Path(root, labels.format(**names)), content(index))


def summarize_as_coco(with_polygons, splits=("train", "val")):
    write_data_set("{split}", None, None, splits, "coco")
    for split in set(splits):
        numbers = [index for index in range(6) if splits[index // 4] == split]
        annotations = []
        for index in numbers:
            for i, points in build_scene(index):
                x1, y1, x2, y2 = compute_corners(points)
                annotation = dict(bbox=[x1, y1, x2 - x1, y2 - y1], segmentation=[points] if with_polygons else [])
                annotations.append(annotation | dict(image_id=index, category_id=i))
        images = [dict(id=index, file_name=f"{index}.png") for index in numbers]
        categories = [dict(id=i, name=name) for i, name in enumerate(NAMES)]
        save_json(f"coco/{split}.json", dict(images=images, annotations=annotations, categories=categories))
    return summarize_data_set("coco")


def summarize_data_set(root):
    data = read_data_set(root)
    samples = [[(s.path.name, s.size, s.classes, s.objects) for s in split] for split in (data.train, data.val)]
    return data.problems, data.task, data.labels.names, data.has_outlines, samples, data.split


YAML = "names: [cat, no, 猫 1]\nnc: 3\n"
LINES = "cat\nno\n猫 1\n"
DARKNET = {"train.txt": "".join(f"data/obj/{n}.png\n" for n in range(4)), "valid.txt": "data/obj/4.png\ndata/obj/5.png"}


@pytest.mark.parametrize("with_polygons", [False, True])
@pytest.mark.parametrize(
    ("images", "labels", "splits", "files"),
    [
        ("images/{split}", "labels/{split}", "ab", {"x.yml": YAML + "path: /far\ntrain: images/a\nval: [images/b]"}),
        ("{split}/images", "{split}/labels", ("train", "valid"), {"data.yaml": YAML + "train: ../train/images\nval:"}),
        ("{split}/images", "{split}/labels", "ab", {"data.yaml": YAML + "train: C:\\x\\a\\images\nval: ../b/images"}),
        ("obj", "obj", "ab", DARKNET | {"data.yaml": YAML + "train: ./train.txt\nval: valid.txt"}),
        ("obj", "obj", "ab", DARKNET | {"obj.names": LINES}),
        ("{split}", "{split}", ("train", "val"), {"train/classes.txt": LINES, "README.txt": "about"}),
    ],
)
def test_yolo_layouts(images, labels, splits, files, with_polygons):
    write_data_set(images, labels + "/{n}.txt", lambda index: format_yolo(index, with_polygons), splits)
    next(Path("d").rglob("3.txt")).unlink()  # an image with no objects needs no file
    for name, text in files.items():
        save_text(Path("d", name), text)
    assert summarize_data_set("d") == summarize_as_coco(with_polygons)


def test_yolo_val_equal_to_train_is_split_again():
    write_data_set("images/train", "labels/train/{n}.txt", lambda index: format_yolo(index, False))
    save_text("d/data.yaml", "train: images/train\nval: images/train\nnames:\n  0: cat\n  1: no\n  2: 猫 1")
    assert summarize_data_set("d") == summarize_as_coco(False, ("all", "all"))


def test_yolo_splits_may_order_their_names_differently():
    write_data_set(
        "{split}", "{split}/{n}.txt", lambda index: format_yolo(index, False, NAMES[:: 1 if index < 4 else -1])
    )
    save_text("d/train/classes.txt", LINES)
    save_text("d/val/classes.txt", "\n".join(NAMES[::-1]))
    assert summarize_data_set("d") == summarize_as_coco(False)
    scored = read_evaluation_set("d", "detection", read_data_set("d").labels, None)
    assert [sample.classes for sample in scored.val] == [NAMES, NAMES]


def test_yolo_kpt_shape_and_unnamed_classes():
    write_data_set("{split}", "{split}/{n}.txt", lambda index: format_yolo(index, False))
    assert read_data_set("d").labels.names == ["0", "1", "2"]
    write_data_set(
        "{split}", "{split}/{n}.txt", lambda index: format_yolo(index, False).replace("\r", " 0.1 0.2 0.3 0.4\r")
    )
    save_text("d/data.yaml", YAML + "kpt_shape: [2, 2]")
    assert summarize_data_set("d") == summarize_as_coco(False)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train/1.txt", "3 0.5 0.5 0.2 0.2", "line 1 has class 3, which data.yaml does not name"),
        ("train/1.txt", "\n0 20 15 8 8", "line 2 has 20.*fractions"),
        ("train/1.txt", "0 0,5 0,5 0,2 0,2", "only numbers"),
        ("train/1.txt", "0 0.5 0.5 0.2 0.2 -1.57", "has 6 numbers"),
        ("train/1.txt", "0 0.5 0.5 nan 0.2", "has nan"),
        ("data.yaml", "names: [cat", "not valid YAML"),
        ("data.yaml", "names: [cat, ~, dog]", "give each class a name"),
        ("data.yaml", "nc: 4\nnames: [a, b, c]", "their count"),
    ],
)
def test_invalid_yolo_file_is_reported(name, text, message):
    write_data_set("{split}", "{split}/{n}.txt", lambda index: format_yolo(index, False))
    save_text("d/data.yaml", YAML)
    save_text(Path("d", name), text)
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        read_data_set("d").refuse_problems()


@pytest.mark.parametrize("with_polygons", [False, True])
@pytest.mark.parametrize(("suffix", "content"), [("xml", format_voc), ("json", format_labelme)])
@pytest.mark.parametrize(
    ("images", "labels"), [("{split}", "{split}"), ("images/{split}", "annotations/{split}"), ("pics", "{split}")]
)
def test_voc_and_labelme_layouts(images, labels, suffix, content, with_polygons):
    write_data_set(images, f"{labels}/{{n}}.{suffix}", lambda index: content(index, with_polygons))
    assert summarize_data_set("d") == summarize_as_coco(with_polygons)


def test_voc_split_lists():
    write_data_set("VOC2007/JPEGImages", "VOC2007/Annotations/{n}.xml", format_voc)
    for name, text in {"train.TXT": "0\n1\n2\n3", "val.txt": "4\n5", "cat_val.txt": "0 -1", "test.txt": "9"}.items():
        save_text(f"d/VOC2007/ImageSets/Main/{name}", text)
    assert summarize_data_set("d") == summarize_as_coco(False)
    save_text("d/VOC2007/ImageSets/Main/train.TXT", "\n")
    assert "train.TXT: it lists no images" in read_data_set("d").problems[0]


def test_voc_difficult_objects_and_unlabeled_images():
    write_data_set("{split}", "{split}/{n}.xml", lambda index: format_voc(index, extra="<difficult>1</difficult>"))
    write_noise_image("d/train/later.png")
    data = read_data_set("d")
    assert [annotation["iscrowd"] for annotation in data.train[0].objects] == [1, 0, 0]
    assert len(data.train) == 4 and any("train/later.png" in note for note in data.notes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "not valid XML"),
        ("<ymin>2.5", "<ymin>2,5", "object 1 has '2,5' as <ymin>"),
        ("<name>no", "<name>", "object 2 has no name"),
        ("<width>40", "<width>80", "says 80×30"),
    ],
)
def test_invalid_voc_file_is_reported(old, new, message):
    write_data_set("{split}", "{split}/{n}.xml", format_voc)
    save_text("d/train/0.xml", format_voc(0).replace(old, new))
    (problem,) = read_data_set("d").problems
    assert "train/0.xml" in problem and message in problem


def test_labelme_groups_circles_bitmaps_and_lines():
    write_data_set("{split}", "{split}/{n}.json", lambda index: format_labelme(index, True))
    Image.new("1", (3, 2), 1).save(png := io.BytesIO(), "PNG")
    shapes = [
        dict(label="cat", group_id=0, points=[[1, 1], [5, 1], [5, 5]]),
        dict(label="no", group_id=0, shape_type="circle", points=[[20, 15], [23, 19]]),
        dict(label="cat", group_id=0, shape_type="rectangle", points=[[30, 20], [34, 24]]),
        dict(label="no", shape_type="mask", points=[[7, 8], [9, 9]], mask=base64.b64encode(png.getvalue()).decode()),
        dict(label="cat", shape_type="line", points=[[1, 1], [9, 9]]),
        dict(label="__ignore__", points=[[1, 1], [5, 1], [5, 5]]),
    ]
    save_json("d/train/0.json", format_labelme(0, True) | dict(shapes=shapes))
    data = read_data_set("d")
    first = data.train[0]
    assert first.classes == ["cat", "no", "no"] and "Left out points and lines: 1." in data.notes
    assert [annotation["bbox"] for annotation in first.objects] == [[1, 1, 33, 23], [15, 10, 10, 10], [7, 8, 3, 2]]
    assert rle.area(first.objects[2]["segmentation"]) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"shapes": [{"lab', "not valid JSON"), ("", "not valid JSON"), ('{"shapes": [{}]}', "label")],
)
def test_invalid_labelme_file_is_reported(text, message):
    write_data_set("{split}", "{split}/{n}.json", lambda index: format_labelme(index, True))
    save_text("d/train/0.json", text)
    with pytest.raises(UsageError, match=rf"train/0\.json: .*{message}"):
        read_data_set("d").refuse_problems()


def test_task_selects_the_format():
    write_class_directories("d")
    write_mask_directories("e")
    for path in Path("d").glob("*/*.png"):
        save_text(path.with_suffix(".txt"), format_yolo(0, False))
        save_text(f"e/labels/{path.stem}.txt", format_yolo(0, False))
    assert (read_data_set("d").task, read_data_set("d", "classification").labels.names) == ("detection", ["cat", "dog"])
    assert "also has YOLO" in read_data_set("e").notes[0]
    assert sum(len(sample.objects) for sample in read_data_set("e", "detection").train) == 12
    with pytest.raises(UsageError, match=r"classification needs .*class directories.*has masks"):
        read_data_set("e", "classification")


@pytest.mark.parametrize(
    ("name", "text", "description"),
    [
        ("annotations.xml", "<?xml version='1.0'?><annotations><image name='0.png'/></annotations>", "CVAT XML"),
        ("export.json", '[{"annotations": [{"result": [{"from_name": "label"}]}]}]', "Label Studio JSON"),
        ("labels.json", '{"classes": ["a"], "labels": {"0": 0}}', "FiftyOne JSON"),
        ("labelTxt/0.txt", "1 2 3 4 5 6 7 8 plane 0", "DOTA text"),
        ("labels.xlsx", "", "a spreadsheet to save as CSV"),
    ],
)
@pytest.mark.parametrize(("directory", "task"), [("images", None), ("data", None), ("data", "detection")])
def test_unsupported_label_format_is_named(name, text, description, directory, task):
    write_data_set(directory, None, None)
    save_text(Path("d", name), text)
    with pytest.raises(UsageError, match=rf"{description} \({name}\)"):
        read_data_set("d", task).refuse_problems()


@pytest.mark.parametrize(("name", "classes", "train", "val"), [("coco-yolo", 80, 24, 8), ("bccd", 3, 205, 87)])
@pytest.mark.slow
def test_public_data_sets(shared, name, classes, train, val):
    data = read_data_set(shared / name)
    assert (len(data.labels.names), len(data.train), len(data.val), data.problems) == (classes, train, val, [])


def test_labelme_files_match_their_coco_export(shared):
    actual, expected = (read_data_set(shared / "labelme" / name) for name in ("json", "coco"))
    for first, second in zip(
        *(sorted(d.train + d.val, key=lambda s: s.path.name) for d in (actual, expected)), strict=True
    ):
        assert first.classes == second.classes
        assert np.allclose(
            *([annotation["bbox"] for annotation in sample.objects] for sample in (first, second)), atol=2
        )


@pytest.mark.parametrize("kind", ["txt", "xml", "json", "masks"])
def test_each_file_is_opened_once(kind, monkeypatch):
    if kind == "masks":
        save_text(write_mask_directories("d") / "classes.txt", LINES)
    else:
        write_data_set(
            "{split}",
            f"{{split}}/{{n}}.{kind}",
            lambda n: dict(txt=format_yolo, xml=format_voc, json=format_labelme)[kind](n, True),
        )
    opened, open_file = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *args, **named: opened.append(path) or open_file(path, *args, **named)
    )
    data = read_data_set("d")
    assert sorted(path for path in opened if data.root in path.parents) == sorted(data.root.rglob("*.*"))
