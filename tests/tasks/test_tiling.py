"""Tiled training and prediction, for large images with small objects."""

from pathlib import Path

import data_sets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from PIL import Image
from pycocotools import mask as rle
from runs import SHALLOW, read_json
from scipy import ndimage

from coatformer import api
from coatformer.data.description import Sample
from coatformer.data.objects import box_to_polygons, encode_rle
from coatformer.engine.recipes import format_config
from coatformer.tasks.crops import create_crop
from coatformer.tasks.detection import inference
from coatformer.tasks.detection.box_masks import encode_box_mask
from coatformer.tasks.detection.crops import add_objects
from coatformer.tasks.loading import load_task
from coatformer.weights.tiling import Tiling

SLIM_BOX_HEAD = {
    "model.roi_head.bbox_head.fc_out_channels": 32,
    "model.roi_head.bbox_roi_extractor.roi_layer.sampling_ratio": 1,
}


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 32))
def test_tile_cores_partition_image_with_half_overlap_margin(width, height, overlap):
    covered = np.zeros((height, width), int)
    for (left, top, right, bottom), (x0, y0, x1, y1) in Tiling(64, 1, overlap).compute_tiles(width, height):
        covered[y0:y1, x0:x1] += 1
        assert (right - left, bottom - top) == (min(64, width), min(64, height))
        assert x0 == 0 or x0 - left >= overlap // 2
        assert y1 == height or bottom - y1 >= overlap // 2
    assert (covered == 1).all()


@given(st.lists(st.floats(-9, 49), min_size=4, max_size=4), st.integers(0, 9), st.booleans())
def test_box_mask_encoding_matches_mmdet_paste(corners, seed, full):
    box = [*np.minimum(corners[:2], corners[2:]).tolist(), *(np.maximum(corners[:2], corners[2:]) + 1).tolist()]
    mask = torch.rand(1, 1, 28, 28, generator=torch.Generator().manual_seed(seed)) + full
    expected = _do_paste_mask(mask, torch.tensor([box]), 30, 40, skip_empty=False)[0][0].numpy()
    actual = rle.decode(encode_box_mask(mask[0, 0].numpy(), box, (30, 40)))
    assert (actual == (expected >= 0.5))[np.abs(expected - 0.5) > 1e-3].all()


def detect_rectangles(inputs, samples):
    """A perfect detector of white rectangles."""
    slices = ndimage.find_objects(ndimage.label(inputs[0, 0])[0])
    boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in slices]).float().reshape(-1, 4)
    count = len(boxes)
    fields = dict(scores=torch.rand(count), labels=torch.zeros(count).long(), masks=torch.ones(count, 28, 28))
    samples[0].pred_instances = InstanceData(bboxes=boxes, **fields)
    return samples


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([12, 40, 110]))
def test_tiled_detection_returns_each_object_once_and_whole(seed, largest):
    rng, image = np.random.default_rng(seed), torch.zeros(1, 3, 200, 256)
    for _ in range(30):
        (x, y), (width, height) = rng.integers(0, 190, 2), rng.integers(8, largest, 2)
        if not image[..., max(0, y - 2) : y + height + 2, max(0, x - 2) : x + width + 2].any():
            image[..., y : y + height, x : x + width] = 1
    sample = DetDataSample(metainfo=dict(img_shape=(200, 256), ori_shape=(400, 512), scale_factor=(0.5, 0.5)))
    expected = detect_rectangles(image, [DetDataSample()])[0].pred_instances.bboxes * 2
    instances = inference.predict_instances(detect_rectangles, Tiling(64, 0.5, 16), image, [sample])[0].pred_instances
    assert sorted(instances.bboxes.tolist()) == sorted(expected.tolist())
    areas = (instances.bboxes[:, 2:] - instances.bboxes[:, :2]).prod(1)
    assert rle.area(instances.masks).tolist() == pytest.approx(areas.tolist(), rel=0.03)


@pytest.mark.parametrize("encoded", [False, True])
def test_crop_clips_boxes_and_segmentations(encoded):
    boxes = [[20, 20, 40, 40], [100, 20, 40, 40], [124, 80, 40, 40]]
    segmentations = [encode_rle(box_to_polygons(box), 400, 200) if encoded else box_to_polygons(box) for box in boxes]
    objects = [
        dict(bbox=box, segmentation=segmentation) for box, segmentation in zip(boxes, segmentations, strict=True)
    ]
    crop = create_crop(Sample(Path(), list("abc"), objects, size=(400, 200)), 0.5, (4, 0, 64, 64), Path("x"))
    add_objects([crop])
    assert crop.classes == ["a", "b"]
    for annotation, box in zip(crop.objects, ([6, 10, 20, 20], [46, 10, 14, 20]), strict=True):
        assert annotation["bbox"] == box == rle.toBbox(encode_rle(annotation["segmentation"], 60, 64)).tolist()


def write_recipe_with_size(recipe, size):
    """Unlike --size, a config's own size allows tiling."""
    task = load_task(recipe)
    task.config.set_input_size(size)
    Path("small.py").write_text(format_config(task.cfg))
    return "small.py"


def write_line_data_set(root, size, count):
    for i in range(count):
        mask = np.zeros(size[::-1], np.uint8)
        mask[10 + i :: 61], mask[11 + i :: 61], mask[12 + i :: 61] = 255, 255, 255
        data_sets.save_mask(f"{root}/masks/{i}.png", mask)
        path = data_sets.write_noise_image(f"{root}/images/{i}.png", size, (60, 60, 60))
        Image.fromarray(np.maximum(Image.open(path), mask[..., None])).save(path)
    return root


@pytest.mark.slow
def test_thin_lines_in_large_images_are_learned_with_tiles(cli, caplog):
    caplog.set_level("INFO", "coatformer")
    data = write_line_data_set("d", (400, 300), 3)
    options = dict(data=data, cfg_options=SHALLOW | {"optim_wrapper.optimizer.lr": 0.02})
    run = api.train(write_recipe_with_size("upernet_coatformer_n", 128), epochs=3, work_dir="run", **options)
    assert "100% of their size, in tiles of 128 px" in caplog.text
    assert read_json("run/per_class.json")["255"]["IoU"] > 30
    assert api.evaluate("run", data).metrics == pytest.approx(run.metrics)
    assert api.evaluate("run", data, size=32).metrics["mIoU"] < run.metrics["mIoU"] - 10

    prediction = api.Predictor("run")("d/images/0.png")
    threshold = read_json("run/model/config.json")["thresholds"][1]
    assert ((prediction.probabilities[1] > threshold) == prediction.classes).mean() > 0.9999

    api.train("upernet_coatformer_n", epochs=1, size=32, work_dir="shrunk", **options)
    assert (
        "shrunk to about 11%" in caplog.text and "factor" not in read_json("shrunk/model/config.json")["preprocessing"]
    )
    assert Image.open("shrunk/data/crops/0_0.jpg").size == (85, 64)


@pytest.mark.slow
def test_thin_region_in_one_image_enables_tiling():
    for split, count in (("train", 26), ("val", 1)):
        for i in range(count):
            mask = np.zeros((600, 600), np.uint8)
            mask[300:303] = i == 7 or split == "val"
            data_sets.save_mask(f"d/{split}/masks/{i:02}.png", mask)
            data_sets.write_noise_image(f"d/{split}/images/{i:02}.jpg", (600, 600))
    assert (
        load_task("upernet_coatformer_n").data.analyze_dataset(api.check("d"), None, Path("crops")).tiling.factor == 1
    )


@pytest.mark.slow
def test_crowded_panorama_enables_tiling_and_raises_detection_limit():
    boxes = [[x, y, 12, 12] for x in range(4, 750, 21) for y in (4, 24, 44)]
    for split in ("train", "val"):
        data_sets.write_noise_image(f"d/{split}/1.png", (768, 64))
        objects = [dict(id=i, image_id=1, category_id=1, bbox=box) for i, box in enumerate(boxes, 1)]
        content = dict(images=[dict(id=1, file_name="1.png")], annotations=objects, categories=[dict(id=1, name="x")])
        data_sets.save_json(f"d/{split}/labels.json", content)
    recipe, overrides = write_recipe_with_size("mask_rcnn_coatformer_n", 160), SHALLOW | SLIM_BOX_HEAD
    run = api.train(recipe, data="d", epochs=1, work_dir="run", cfg_options=overrides)
    assert read_json("run/model/config.json")["preprocessing"]["factor"] == 1
    assert {Image.open(path).size for path in Path("run/data/crops").iterdir()} == {(192, 192)}
    with pytest.raises(api.UsageError, match="Pass --data with --size"):
        api.train("run/config.py", size=64, resume=True)
    assert api.evaluate("run", "d").metrics == pytest.approx(run.metrics)
    api.train("run/config.py", work_dir="again")
    assert Path("again/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()
    records = api.Predictor("run", threshold=0)("d/val/1.png").records
    assert len(records) > 100

    api.train("mask_rcnn_coatformer_n", data="d", epochs=1, size=64, work_dir="whole", cfg_options=overrides)
    assert read_json("whole/model/config.json")["heads"]["test_cfg"]["rcnn"]["max_per_img"] == 2 * len(boxes)

    # One epoch finds few true objects. With the tiled predictions as labels, only a tiled evaluation finds them all.
    objects = [dict(id=i, image_id=1, category_id=1, bbox=record["bbox"]) for i, record in enumerate(records, 1)]
    data_sets.save_json("d/val/labels.json", content | {"annotations": objects})
    assert api.evaluate("run", "d").metrics["bbox_mAP"] > 90
