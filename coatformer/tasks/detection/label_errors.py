"""The most probable error in each image's boxes, judged by a detector's predictions."""

from collections import Counter

import numpy as np

from ...engine.metrics import MISPLACED, MISSING, WRONG_CLASS, LabelError
from .operating_point import ImageObjects, compute_overlaps

_MIN_IOU = 0.2  # boxes that overlap less are of different objects
_FIT_IOUS = (0.45, 0.65)  # over this range, the fit of two boxes rises from 0 to 1


def find_label_errors(images: list[ImageObjects], object_counts: np.ndarray) -> list[LabelError]:
    """A disagreement that most images have is a bias of the labels or of the model, and so has a lower weight."""
    candidates = [_list_candidates(image, object_counts) for image in images]
    totals: Counter[tuple[str, int | None]] = Counter()
    for errors in candidates:
        totals.update({key: error.score for key, error in errors.items()})

    def discount_error(key: tuple[str, int | None], error: LabelError) -> LabelError:
        return error._replace(score=error.score * (1 - (totals[key] - error.score) / len(images)))

    return [
        max((discount_error(*item) for item in errors.items()), key=lambda error: error.score, default=LabelError())
        for errors in candidates
    ]


def _list_candidates(image: ImageObjects, object_counts: np.ndarray) -> dict[tuple[str, int | None], LabelError]:
    """Return the strongest disagreement for each kind and predicted class. Classes without objects are ignored."""
    detections, objects = [item for item in image.detections if object_counts[item["label"]]], image.objects
    if not detections:
        return {}
    classes = np.array([item["label"] for item in detections])
    confidences = np.sqrt([item["score"] for item in detections])  # so that a class with lower scores can rank high
    overlaps = compute_overlaps(detections, objects)  # detections × objects, as are the following
    is_same_class = classes[:, None] == np.array([item["label"] for item in objects])
    fits = np.interp(overlaps, _FIT_IOUS, (0, 1))
    # The confidence that no box accounts for, and the degree to which no detection confirms a box.
    surplus = confidences * (1 - (fits * is_same_class).max(1, initial=0))
    doubts = 1 - (confidences[:, None] * fits * is_same_class).max(0)
    is_counterpart = np.where(is_same_class, overlaps >= _MIN_IOU, overlaps >= _FIT_IOUS[0])
    pair_scores = surplus[:, None] * doubts * is_counterpart

    errors = []
    for item, scores in zip(objects, pair_scores.T, strict=True):
        if scores.any() and not item.get("iscrowd"):
            predicted = int(classes[scores.argmax()])
            kind = MISPLACED if predicted == item["label"] else WRONG_CLASS
            errors.append(LabelError(float(scores.max()), kind, item["label"], predicted, item["bbox"]))
    has_box = (pair_scores > surplus[:, None] / 2).any(1) | (overlaps >= _FIT_IOUS[0]).any(1)
    for i in np.flatnonzero(~has_box):
        errors.append(LabelError(float(surplus[i]), MISSING, None, int(classes[i]), detections[i]["bbox"]))
    return {(error.kind, error.predicted): error for error in sorted(errors, key=lambda error: error.score)}
