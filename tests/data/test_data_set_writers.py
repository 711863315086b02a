"""The readers, and independent libraries, get back what the writers were given."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw
from pycocotools import mask as rle
from pycocotools.coco import COCO
from torchvision.datasets import VOCDetection

from coatformer import api
from coatformer.data.description import Labels, Sample
from coatformer.data.masks import TRANSPARENT, read_mask
from coatformer.data.writers import WRITERS
from coatformer.data.writers.polygons import join_rings, trace_polygons

WIDTH, HEIGHT = 60, 40
NAMES = ["猫 [x](y)", "<b>a & b</b>", "no", "#1: 'é', \"q\"", "007", "=unused"]
LABELS = Labels(NAMES, [0, 7, 30, 31, 32, 40])


def encode_mask(mask):
    encoded = rle.encode(np.asfortranarray(mask, np.uint8))
    return encoded | {"counts": encoded["counts"].decode()}


def decode_mask(segmentation, height=HEIGHT, width=WIDTH):
    is_rle = isinstance(segmentation, dict)
    return rle.decode(segmentation if is_rle else rle.merge(rle.frPyObjects(segmentation, height, width)))


def encode_noise(seed):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def create_masks():
    """A ring around an island, two separate parts, a line at the border, an L, and a part with two holes."""
    masks = np.zeros((5, HEIGHT, WIDTH), np.uint8)
    masks[0, 2:20, 3:25], masks[0, 6:16, 7:20], masks[0, 9:12, 10:14] = 1, 0, 1
    masks[1, 25:30, 2:8] = masks[1, 33:40, 15:22] = 1
    masks[2, 5:30, 59] = 1
    masks[3, 0:15, 30:33] = masks[3, 12:15, 30:50] = 1
    masks[4, 20:36, 30:52], masks[4, 23:27, 33:38], masks[4, 30:33, 44:49] = 1, 0, 0
    return masks


def write_data_set(format_name, objects, stems=("a", "b", "c")):
    """Each of `stems` gets `objects`, and a further image gets none. Return the samples that `check` reads."""
    writer = WRITERS[format_name](Path("out"), LABELS)
    for seed, stem in enumerate([*stems, "empty"]):
        items = [] if stem == "empty" else objects
        path = writer.write_image(stem, ".png", encode_noise(seed))
        writer.write_labels(Sample(path, NAMES[: len(items)], items, size=(WIDTH, HEIGHT)), None)
    writer.finish()
    data = api.check("out")
    assert data.problems == [] and data.labels.names == NAMES
    samples = {sample.path.stem: sample for sample in data.train + data.val}
    assert samples.pop("empty").objects == [] and len(samples) == len(stems)
    assert all(sample.classes == NAMES[: len(objects)] for sample in samples.values())
    return samples


@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc", "labelme"])
def test_boxes_and_class_names_are_read_back(format_name):
    boxes = [[0, 0, 60, 40], [1.25, 2.5, 10.75, 3.33], [50.01, 30, 9.99, 10], [5, 5, 1, 1], [20, 10, 7, 21]]
    for sample in write_data_set(format_name, [{"bbox": box, "score": 0.9} for box in boxes]).values():
        np.testing.assert_allclose([item["bbox"] for item in sample.objects], boxes, atol=1e-6)


@pytest.mark.parametrize("format_name", ["coco", "yolo", "labelme"])
def test_masks_with_holes_and_several_parts_are_read_back(format_name):
    masks = create_masks()
    objects = [{"bbox": rle.toBbox(m).tolist(), "segmentation": m, "score": 0.9} for m in map(encode_mask, masks)]
    sample = write_data_set(format_name, objects)["a"]
    np.testing.assert_array_equal([decode_mask(item["segmentation"]) for item in sample.objects], masks)
    assert [item["bbox"] for item in sample.objects] == [item["bbox"] for item in objects]


@pytest.mark.parametrize("format_name", ["coco", "yolo", "labelme"])
def test_a_mask_that_is_empty_or_much_smaller_than_its_box_is_no_problem(format_name):
    masks = [np.zeros((HEIGHT, WIDTH)), create_masks()[3]]
    objects = [{"bbox": [20, 0, 40, 30], "segmentation": encode_mask(mask), "score": 0.9} for mask in masks]
    sample = write_data_set(format_name, objects)["a"]
    assert [item["bbox"] for item in sample.objects] == [[20, 0, 40, 30], [30, 0, 20, 15]]


@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc", "labelme"])
def test_each_image_keeps_its_own_file_whatever_its_name(format_name):
    stems = ["val/1", "val_1", "VAL_1", "val_1_2", "classes", "labels", ".hidden", "#1 ", "a\nb", "c\\d", "\udcff"]
    stems += ["é", "e\u0301", "猫" * 90, "猫" * 91, "v1.2", "v1", "50%25"]
    samples = write_data_set(format_name, [{"bbox": [1, 2, 30, 20], "score": 0.9}], stems)
    assert {sample.path.read_bytes() for sample in samples.values()} == set(map(encode_noise, range(len(stems))))
    assert len({stem.casefold() for stem in samples}) == len(stems)


@pytest.mark.parametrize("detection_count", [0, 2])
@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc", "labelme"])
def test_images_without_detections_are_read_back(format_name, detection_count):
    writer = WRITERS[format_name](Path("out"), LABELS)
    for seed in range(12):
        items = [{"bbox": [5, 5, 20, 10], "score": 0.9}] if seed < detection_count else []
        path = writer.write_image(str(seed), ".png", encode_noise(seed))
        writer.write_labels(Sample(path, NAMES[: len(items)], items, size=(WIDTH, HEIGHT)), None)
    writer.finish()
    data = api.check("out")
    samples = data.train + data.val
    assert (data.labels.names, len(samples), sum(len(s.objects) for s in samples)) == (NAMES, 12, detection_count)
    assert ["it holds no objects" in problem for problem in data.problems] == ([] if detection_count else [True])


def test_pycocotools_reads_the_coco_file():
    masks = create_masks()
    write_data_set("coco", [{"bbox": [0, 0, 1, 1], "segmentation": encode_mask(m), "score": 0.9} for m in masks])
    coco = COCO("out/annotations/instances_default.json")
    assert all(Path("out/images", image["file_name"]).is_file() for image in coco.imgs.values())
    assert [len(coco.imgToAnns[image_id]) for image_id in coco.imgs] == [5, 5, 5, 0]
    assert [coco.cats[item["category_id"]]["name"] for item in coco.imgToAnns[1]] == NAMES[:5]
    assert [item["area"] for item in coco.imgToAnns[1]] == masks.sum((1, 2)).tolist()
    np.testing.assert_array_equal([coco.annToMask(item) for item in coco.imgToAnns[1]], masks)


@pytest.mark.parametrize(("values", "expected"), [([1, 7], [1, 7]), ([0, 7], [1, 8])])
def test_coco_category_ids_are_the_models_unless_one_is_zero(values, expected):
    WRITERS["coco"](Path("out"), Labels(["a", "b"], values)).finish()
    assert COCO("out/annotations/instances_default.json").getCatIds() == expected


def test_torchvision_reads_the_voc_directory():
    writer = WRITERS["voc"](Path("VOCdevkit/VOC2012"), LABELS)
    path = writer.write_image("a", ".jpg", encode_noise(0))
    writer.write_labels(Sample(path, NAMES[:2], [{"bbox": [1, 2, 3, 4.5]}] * 2, size=(WIDTH, HEIGHT)), None)
    writer.finish()
    _, target = VOCDetection(".", "2012", "train")[0]
    assert [item["name"] for item in target["annotation"]["object"]] == NAMES[:2]
    assert target["annotation"]["object"][0]["bndbox"] == {"xmin": "1", "ymin": "2", "xmax": "4", "ymax": "6.5"}
    assert json.loads(Path("VOCdevkit/VOC2012/dataset_meta.json").read_bytes()) == {"labels": NAMES}


@pytest.mark.parametrize("names", [["a b", "a  b"], ["a\x01", "b"], [" ", "b"]])
def test_class_names_that_a_format_cannot_store_are_refused(names):
    with pytest.raises(api.UsageError, match="cannot store the class names"):
        WRITERS["voc"](Path("out"), Labels(names, [1, 2]))


@given(arrays(bool, (9, 12)).filter(np.any))
def test_the_polygon_of_any_mask_covers_the_same_pixels(mask):
    polygon = join_rings(trace_polygons({"segmentation": encode_mask(mask)}))
    expected = encode_mask(mask)
    assert rle.iou([encode_mask(decode_mask([polygon.ravel().tolist()], 9, 12))], [expected], [0])[0, 0] >= 0.98
    assert mask.sum() > 49 or (decode_mask([polygon.ravel().tolist()], 9, 12) == mask).all()


def test_a_large_mask_gets_few_vertices():
    image = Image.new("1", (300, 300))
    ImageDraw.Draw(image).ellipse((20, 30, 280, 250), 1)
    mask = np.asarray(image)
    (polygon,) = trace_polygons({"segmentation": encode_mask(mask)})
    actual = decode_mask([polygon.ravel().tolist()], 300, 300)
    assert len(polygon) < 100 and (actual & mask).sum() / (actual | mask).sum() > 0.99


@pytest.mark.parametrize(
    "labels",
    [
        Labels(NAMES[:4], [0, 1, 2, 3], 255),
        Labels(NAMES[:3], [1, 2, 9], 0),
        Labels(NAMES[:2], [0, 255]),
        Labels(NAMES[:3], [0, 300, 7000], 255),
        Labels(NAMES[:3], [0, 1, 2], 255, palette=[0, 0x800000, 0x008000]),
        Labels(NAMES[:4], [0xFF0000, 0, 0x102030, 0xFFFFFF], colour_masks=True),
        Labels(NAMES[:2], [TRANSPARENT, 0], colour_masks=True),
    ],
    ids=["indices", "from_one", "binary", "16_bit", "palette", "colors", "transparent"],
)
def test_class_maps_are_read_back_with_their_names_and_values(labels):
    writer = WRITERS["masks"](Path("out"), labels)
    class_map = np.tile(np.arange(WIDTH, dtype=np.uint8) // 10 % len(labels.names), (HEIGHT, 1))
    for seed in range(3):
        writer.write_labels(Sample(writer.write_image("a", ".png", encode_noise(seed))), class_map)
    writer.finish()
    data = api.check("out")
    assert data.problems == [] and len(data.train + data.val) == 3
    assert (data.labels.names, data.labels.values) == (labels.names, labels.values)
    np.testing.assert_array_equal(read_mask(data.train[0].mask, data.labels), class_map)


def test_empty_binary_masks_keep_both_classes():
    writer = WRITERS["masks"](Path("out"), labels := Labels(NAMES[:2], [0, 255]))
    for seed in range(3):
        writer.write_labels(
            Sample(writer.write_image("a", ".png", encode_noise(seed))), np.zeros((HEIGHT, WIDTH), "u1")
        )
    writer.finish()
    data = api.check("out")
    assert (data.problems, data.labels) == ([], labels)
