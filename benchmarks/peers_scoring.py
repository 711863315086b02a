"""The metrics with which `peers.py` scores every system, at the resolution of the labels."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from coatformer.data.description import DataSet, Sample

IGNORE_INDEX = 255

Detect = Callable[[Path], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Return an image's boxes as (x1, y1, x2, y2), their scores and their class indices."""
Segment = Callable[[Path], np.ndarray]
"""Return an image's map of class indices."""


def read_class_indices(sample: Sample, dataset: DataSet) -> np.ndarray:
    lookup_table = np.full(256, IGNORE_INDEX, np.uint8)
    lookup_table[dataset.labels.values] = range(len(dataset.labels.names))
    return lookup_table[np.asarray(Image.open(sample.mask))]


def create_coco_boxes(samples: list[Sample], class_names: list[str]) -> dict[str, Any]:
    """Return COCO annotations without masks. A category's id is its class index, and an image's id its index."""
    images, annotations = [], []
    for image_id, sample in enumerate(samples):
        width, height = sample.size
        images.append({"id": image_id, "file_name": sample.path.name, "width": width, "height": height})
        for name, annotation in zip(sample.classes, sample.objects, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": class_names.index(name)}
            box = annotation["bbox"]
            annotations.append({**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": annotation.get("iscrowd", 0)})
    categories = [{"id": index, "name": name} for index, name in enumerate(class_names)]
    return {"images": images, "annotations": annotations, "categories": categories}


def score_detector(detect: Detect, dataset: DataSet) -> dict[str, float]:
    detections = [
        {"image_id": image_id, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "category_id": label}
        for image_id, sample in enumerate(dataset.val)
        for (x1, y1, x2, y2), score, label in zip(*(array.tolist() for array in detect(sample.path)), strict=True)
    ]
    if not detections:  # which `loadRes` rejects
        return {"AP": 0.0, "AP50": 0.0}
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = create_coco_boxes(dataset.val, dataset.labels.names)
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"AP": 100 * evaluation.stats[0], "AP50": 100 * evaluation.stats[1]}


def score_segmenter(segment: Segment, dataset: DataSet) -> dict[str, float]:
    class_count = len(dataset.labels.names)
    confusion = np.zeros((class_count, class_count), np.int64)
    for sample in dataset.val:
        target = read_class_indices(sample, dataset).astype(np.int64)
        pairs = (target * class_count + segment(sample.path))[target != IGNORE_INDEX]
        confusion += np.bincount(pairs, minlength=confusion.size).reshape(confusion.shape)
    intersection = confusion.diagonal()
    union = confusion.sum(0) + confusion.sum(1) - intersection
    return {"mIoU": 100 * float(np.mean(intersection[union > 0] / union[union > 0]))}
