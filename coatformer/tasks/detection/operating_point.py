"""The threshold of each class, and the precision, the recall and the confusion matrices at those thresholds."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from ...engine.metrics import ImageRecord, compute_confidence_curve, to_percent
from .processing import DEFAULT_THRESHOLD


class ImageObjects(NamedTuple):
    """COCO results and annotations, which have their class index as `label`."""

    path: str
    detections: list[dict[str, Any]]
    objects: list[dict[str, Any]]


class OperatingPoint:
    """Boxes match at an IoU of 0.5. Without `thresholds`, each class gets the one that gives the best F1."""

    def __init__(self, images: list[ImageObjects], class_count: int, thresholds: list[float] | None) -> None:
        object_labels = [item["label"] for image in images for item in image.objects if not item.get("iscrowd")]
        self.object_counts = np.bincount(np.array(object_labels, int), minlength=class_count)
        rows = [
            (detection["label"], detection["score"], match is not None)
            for image in images
            for detection, match in _match_detections(image.detections, image.objects, same_class=True)
            if detection
        ]
        labels, confidences, is_true_positive = np.array(rows, float).reshape(-1, 3).T
        labels = labels.astype(int)
        self.curve = compute_confidence_curve(confidences, is_true_positive, len(object_labels))
        self.thresholds = thresholds or [
            _find_best_threshold(confidences[labels == i], is_true_positive[labels == i], count)
            for i, count in enumerate(self.object_counts)
        ]
        is_kept = confidences >= np.array(self.thresholds)[labels]
        true_positives = np.bincount(labels, is_kept * is_true_positive, class_count)
        self.recall = to_percent(true_positives, self.object_counts)
        precision = np.nan_to_num(to_percent(true_positives, np.bincount(labels, is_kept, class_count)))
        self.precision = np.where(self.object_counts, precision, np.nan)

    def create_record(self, image: ImageObjects) -> ImageRecord:
        """The score is the F1 over the classes that have objects in any image."""
        background = len(self.object_counts)
        confident = [item for item in image.detections if item["score"] >= self.thresholds[item["label"]]]
        confusion = Counter(
            (match["label"] if match else background, detection["label"] if detection else background)
            for detection, match in _match_detections(confident, image.objects, same_class=False)
        )
        box_count = sum(
            count for pair, count in confusion.items() for i in pair if i != background and self.object_counts[i]
        )
        true_positives = sum(count for (label, predicted), count in confusion.items() if label == predicted)
        return ImageRecord(image.path, confusion, 2 * true_positives / box_count if box_count else None)


def compute_overlaps(detections: list[Any], objects: list[Any]) -> np.ndarray:
    """(detections, objects): the IoU of their boxes or, for a crowd, the fraction of the detection inside it."""
    boxes = ([item["bbox"] for item in items] for items in (detections, objects))
    return np.reshape(rle.iou(*boxes, [bool(item.get("iscrowd")) for item in objects]), (len(detections), len(objects)))


def _match_detections(detections: list[Any], objects: list[Any], same_class: bool) -> Iterator[tuple[Any, Any]]:
    """Each detection with its object or None, the best first, and then None with each object that was missed.

    Detections within a crowd are left out.
    """
    detections = sorted(detections, key=lambda detection: -detection["score"])
    is_crowd = np.array([bool(a.get("iscrowd")) for a in objects], bool)
    classes, is_unmatched = np.array([a["label"] for a in objects]), ~is_crowd
    for detection, overlap in zip(detections, compute_overlaps(detections, objects), strict=True):
        is_same_class = classes == detection["label"]
        match_scores = (overlap + is_same_class) * (
            (overlap >= 0.5) & is_unmatched & (is_same_class | (not same_class))
        )
        if match_scores.any():
            is_unmatched[match_scores.argmax()] = False
            yield detection, objects[match_scores.argmax()]
        elif not ((overlap >= 0.5) & is_crowd & is_same_class).any():
            yield detection, None
    yield from ((None, objects[i]) for i in np.flatnonzero(is_unmatched))


def _find_best_threshold(confidences: np.ndarray, is_true_positive: np.ndarray, objects: int) -> float:
    """Half way between the last detection that is kept and the next."""
    if not is_true_positive.any():
        return DEFAULT_THRESHOLD
    order = np.argsort(-confidences, kind="stable")
    last = np.argmax(is_true_positive[order].cumsum() / (np.arange(1, len(order) + 1) + objects))
    return float(np.append(confidences[order], 0)[last : last + 2].mean())
