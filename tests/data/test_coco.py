"""COCO files as each tool writes them."""

import json

import numpy as np
import pytest
from data_sets import save_json, write_noise_image
from PIL import Image
from pycocotools import mask as rle

from coatformer.data.description import count_classes
from coatformer.data.loading import read_data_set
from coatformer.data.objects import to_coco
from coatformer.errors import UsageError

SQUARE = [[4.0, 4.0, 14.0, 4.0, 14.0, 14.0, 4.0, 14.0]]


def build_coco(directory, listed_as="{}", categories=((1, "cat"), (2, "dog")), count=4):
    """`count` images in `directory`, each with one object of each of the last two categories."""
    for i in range(count):
        write_noise_image(f"{directory}/{i}.jpg")
    pairs = [(i, category) for i in range(count) for category, _ in categories[-2:]]
    return dict(
        images=[dict(id=i, file_name=listed_as.format(f"{i}.jpg"), width=40, height=30) for i in range(count)],
        categories=[dict(id=i, name=name) for i, name in categories],
        annotations=[
            dict(id=n, image_id=i, category_id=category, bbox=[4, 4, 10, 10], segmentation=SQUARE)
            for n, (i, category) in enumerate(pairs)
        ],
    )


def write_and_read(content):
    save_json("d/annotations.json", content)
    return read_data_set("d")


def list_objects(data):
    return [annotation for sample in data.train + data.val for annotation in sample.objects]


@pytest.mark.parametrize(
    ("file", "directory", "listed_as"),
    [
        ("annotations/instances_{}2017.json", "{}2017", "{}"),  # COCO
        ("{}/_annotations.coco.json", "{}", "{}"),  # Roboflow
        ("annotations/instances_{}.json", "images/{}", "{}"),  # CVAT
        ("{}/result.json", "{}/images", "images\\1/{}"),  # Label Studio, on Windows
        ("{}/result.json", "{}/images", "../../media/upload/1/{}"),
        ("{}/annotations.json", "{}/JPEGImages", "JPEGImages\\{}"),  # labelme
    ],
)
def test_layouts_and_missing_fields(file, directory, listed_as):
    for split, encoding in (("train", "utf-8-sig"), ("val", "utf-16")):
        save_json(f"d/{file.format(split)}", build_coco(f"d/{directory.format(split)}", listed_as), encoding)
    data = read_data_set("d")
    assert not data.problems
    assert [data.get_relative_name(sample.path) for sample in data.val] == [
        f"{directory.format('val')}/{i}.jpg" for i in range(4)
    ]
    assert [data.get_relative_name(sample.path) for sample in data.train] == [
        f"{directory.format('train')}/{i}.jpg" for i in range(4)
    ]
    assert list_objects(data) == [dict(bbox=[4, 4, 10, 10], area=100, iscrowd=0, segmentation=SQUARE)] * 16

    (data.root / directory.format("val") / "2.jpg").unlink()  # the same name in the training split must not replace it
    with pytest.raises(UsageError, match=r"2\.jpg is missing"):
        read_data_set("d").refuse_problems()


def test_labelme_visualizations_are_not_inputs():
    build_coco("d/Visualization")
    data = write_and_read(build_coco("d/JPEGImages", "JPEGImages/{}"))
    assert {sample.path.parent.name for sample in data.train + data.val} == {"JPEGImages"}
    (data.root / "JPEGImages" / "2.jpg").unlink()
    assert read_data_set("d").problems == ["annotations.json: the image JPEGImages/2.jpg is missing"]


def test_two_entries_cannot_resolve_to_one_file():
    content = build_coco("d/first", "first/{}")
    content["images"][1]["file_name"] = "second/0.jpg"
    with pytest.raises(UsageError, match=r"first/0\.jpg and second/0\.jpg is missing"):
        write_and_read(content).refuse_problems()


def test_classes_match_by_name_and_keep_the_training_ids():
    save_json("d/train/a.json", build_coco("d/train", categories=((0, "cat"), (9, "dog"))))
    validation = build_coco("d/val", categories=((1, "dog"), (2, "cat")))
    validation["annotations"] = [
        annotation for annotation in validation["annotations"] if annotation["category_id"] == 1
    ]
    save_json("d/val/a.json", validation)
    data = read_data_set("d")
    written = to_coco(data.val, data.labels, data.root)
    assert written["categories"] == [dict(id=0, name="cat"), dict(id=9, name="dog")]
    assert [(annotation["id"], annotation["category_id"]) for annotation in written["annotations"]] == [
        (i, 9) for i in (1, 2, 3, 4)
    ]


@pytest.mark.parametrize("parent", ["pets", "dog"])
def test_roboflow_parent_category_is_not_a_class(parent):
    content = build_coco("d", categories=((0, parent), (1, "cat"), (2, "dog")))
    for category in content["categories"]:
        category["supercategory"] = parent if category["id"] else "none"
    data = write_and_read(content)
    assert (data.labels.names, data.labels.values) == (["cat", "dog"], [1, 2])
    assert count_classes(data.train + data.val) == {"cat": 4, "dog": 4}


@pytest.mark.parametrize(
    ("marked", "extra", "crowds"), [(8, {}, 0), (1, {"attributes": {"occluded": False}}, 0), (1, {}, 1)]
)
def test_cvat_rle_masks_are_not_crowds(marked, extra, crowds):
    content = build_coco("d/images")
    runs = [4 * 30 + 4, *[10, 20] * 9, 10, 16 + 26 * 30]
    for annotation in content["annotations"][:marked]:
        annotation.update(extra, iscrowd=1, segmentation=dict(size=[30, 40], counts=runs))
    data = write_and_read(content)
    assert sum(annotation["iscrowd"] for annotation in list_objects(data)) == crowds
    assert any("CVAT" in note for note in data.notes) == (not crowds)
    mask = rle.decode(
        next(annotation["segmentation"] for annotation in list_objects(data) if "counts" in annotation["segmentation"])
    )
    assert mask.sum() == mask[4:14, 4:14].sum() == 100


def test_boxes_without_segmentations():
    content = build_coco("d")
    for annotation in content["annotations"]:
        annotation["segmentation"] = []
    data = write_and_read(content)
    assert (data.has_outlines, len(list_objects(data)), data.problems) == (False, 8, [])


def test_degenerate_polygons_are_counted_and_empty_images_kept():
    content = build_coco("d")
    content["annotations"][0]["segmentation"] = [[1, 1, 2, 2]]
    content["annotations"][1]["segmentation"] = [[1, 1], *SQUARE]
    content["annotations"][2].pop("bbox")
    del content["annotations"][-2:]
    data = write_and_read(content)
    assert [(annotation["bbox"], annotation["segmentation"]) for annotation in list_objects(data)] == [
        ([4, 4, 10, 10], SQUARE)
    ] * 6
    assert len(data.train + data.val) == 4
    assert any("under three points" in note and "2" in note for note in data.notes)


def test_stated_size_must_match_the_upright_image():
    content = build_coco("d")
    exif = Image.Exif()
    exif[0x0112] = 6
    write_noise_image("d/0.jpg", (30, 40), exif=exif)  # shown as 40×30, as listed
    write_noise_image("d/1.jpg", (40, 30), exif=exif)
    write_noise_image("d/2.jpg", (80, 60))
    problems = write_and_read(content).problems
    assert [problem.split(":")[0] for problem in problems] == ["1.jpg", "2.jpg"]
    assert "EXIF" in problems[0]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content["annotations"][0].update(category_id=5), "category 5"),
        (lambda content: content["annotations"][0].update(image_id=55), "image 55"),
        (lambda content: content["annotations"][0].update(bbox=[1, 2, np.nan, 4]), "its bbox"),
        (lambda content: content["annotations"][0].update(segmentation=dict(size=[3, 4], counts=[12])), "mask is 4×3"),
        (
            lambda content: [annotation.update(bbox=[4, 4, 24, 24]) for annotation in content["annotations"]],
            "do not fit",
        ),
        (lambda content: content["annotations"].clear(), "no objects"),
        (lambda content: content["images"][1].update(id=0), r"share an id.*0\.jpg and 1\.jpg have 0"),
        (lambda content: content["categories"][1].update(name=None), "category 2 has no name"),
        (lambda content: content.pop("categories"), "no 'categories'"),
    ],
)
def test_invalid_file_is_reported(corrupt, message):
    content = build_coco("d")
    corrupt(content)
    with pytest.raises(UsageError, match=rf"annotations\.json.*{message}"):
        write_and_read(content).refuse_problems()


def test_missing_sizes_are_filled_in_and_empty_images_counted():
    content = build_coco("d")
    content["images"][0].update(width=-1, height=-1)
    del content["annotations"][4:]
    data = write_and_read(content)
    assert not data.problems and {sample.size for sample in data.train} == {(40, 30)}
    assert any(note.startswith("2 of 4 images have no objects") for note in data.notes)


@pytest.mark.parametrize(
    ("rotation", "box"), [(90, [18, 5, 4, 20]), (180, [10, 13, 20, 4]), (-30, [10.34, 8.27, 19.32, 13.46])]
)
@pytest.mark.parametrize("segmentation", [[], [[10, 13, 30, 13, 30, 17, 10, 17]]])
def test_rotated_box_becomes_its_bounds(rotation, box, segmentation):
    content = build_coco("d")
    for annotation in content["annotations"]:
        annotation.update(bbox=[10, 13, 20, 4], segmentation=segmentation, attributes=dict(rotation=rotation))
    data = write_and_read(content)
    assert not data.problems and np.allclose([annotation["bbox"] for annotation in list_objects(data)], box, atol=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(bbox=[20, 15, 35, 28]), r"\[x1, y1, x2, y2\]"),
        (dict(bbox=[4, 4, 14, 14], area=100), r"\[x1, y1, x2, y2\]"),
        (dict(bbox=[32, 22, 16, 16]), "8 of 8 boxes overrun"),  # from their centers
    ],
)
def test_other_box_conventions_are_rejected(changes, message):
    content = build_coco("d")
    for annotation in content["annotations"]:
        annotation.update(changes, segmentation=[])
    with pytest.raises(UsageError, match=message):
        write_and_read(content).refuse_problems()


@pytest.mark.parametrize(
    "copy", [{}, dict(segmentation=[]), dict(segmentation=[], bbox=[4.2, 4, 10, 10]), dict(image_id="again")]
)
def test_duplicate_object_counts_once_and_keeps_its_mask(copy):
    content, triangle = build_coco("d"), [[4.0, 4.0, 14.0, 4.0, 4.0, 14.0]]
    content["images"].append(content["images"][0] | dict(id="again"))
    originals = [annotation | dict(segmentation=triangle) for annotation in content["annotations"]]
    content["annotations"] = [annotation | copy for annotation in originals] + originals
    assert [annotation["segmentation"] for annotation in list_objects(write_and_read(content))] == [triangle] * 8


def test_different_masks_with_one_box_are_not_duplicates():
    content = build_coco("d")
    content["annotations"][0]["segmentation"] = [[4, 4, 14, 4, 4, 14]]
    content["annotations"][1].update(category_id=1, segmentation=[[14, 14, 14, 4, 4, 14]])
    assert len(list_objects(write_and_read(content))) == 8


def test_truncated_file_is_reported(tmp_path):
    text = json.dumps(build_coco("d"))
    (tmp_path / "d" / "export.json").write_text(text[:-20])
    with pytest.raises(UsageError, match=r"export\.json: it is not valid JSON"):
        read_data_set("d")


@pytest.mark.parametrize(
    ("name", "classes", "images"), [("facades", 10, 475), ("coco-sample", 80, 100), ("labelme/coco", 20, 3)]
)
@pytest.mark.slow
def test_public_data_sets(shared, name, classes, images):
    data = read_data_set(shared / name)
    assert (len(data.labels.names), len(data.train + data.val), data.problems) == (classes, images, [])
    assert any(annotation["iscrowd"] for annotation in list_objects(data)) == (name == "coco-sample")
