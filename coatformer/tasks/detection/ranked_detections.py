"""COCO's AP on a resample of the images, from the matches that pycocotools has made once."""

from typing import Any

import numpy as np
from pycocotools.cocoeval import COCOeval, Params

_PARAMS = Params("bbox")


class RankedDetections:
    """The detections of one class in all images, by descending score."""

    def __init__(self, entries: list[dict[str, Any]], image_indices: dict[int, int]) -> None:
        """`entries` are the class's `COCOeval.evalImgs` for objects of any size."""
        indices = np.array([image_indices[entry["image_id"]] for entry in entries], int)
        self.object_images = np.repeat(indices, [int((entry["gtIgnore"] == 0).sum()) for entry in entries])
        order = np.argsort([-score for entry in entries for score in entry["dtScores"]], kind="stable")
        self.detection_images = np.repeat(indices, [len(entry["dtScores"]) for entry in entries])[order]
        is_matched, is_ignored = (  # IoU thresholds × detections
            np.hstack([np.zeros((len(_PARAMS.iouThrs), 0), bool), *(entry[key] != 0 for entry in entries)])[:, order]
            for key in ("dtMatches", "dtIgnore")
        )
        self.is_counted, self.is_true_positive = ~is_ignored, is_matched & ~is_ignored

    @classmethod
    def list_classes(
        cls, evaluation: COCOeval, image_ids: list[int], category_ids: list[int]
    ) -> list["RankedDetections"]:
        entries: dict[int, list[dict[str, Any]]] = {category_id: [] for category_id in category_ids}
        for entry in evaluation.evalImgs:
            if entry and entry["aRng"] == evaluation.params.areaRng[0]:
                entries[entry["category_id"]].append(entry)
        image_indices = {image_id: i for i, image_id in enumerate(image_ids)}
        return [cls(class_entries, image_indices) for class_entries in entries.values()]

    def compute_ap(self, weights: np.ndarray) -> float:
        """Return the AP in percent if image i occurs `weights[i]` times, or NaN if there are then no objects."""
        if not (object_count := weights[self.object_images].sum()):
            return np.nan
        repeats = weights[self.detection_images]
        true_positives = (self.is_true_positive * repeats).cumsum(1)
        precision = true_positives / np.maximum(1, (self.is_counted * repeats).cumsum(1))
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        total = 0.0
        for recall, values in zip(true_positives / object_count, envelope, strict=True):
            positions = np.searchsorted(recall, _PARAMS.recThrs)
            total += values[positions[positions < len(values)]].sum()
        return 100 * total / (len(_PARAMS.iouThrs) * len(_PARAMS.recThrs))
