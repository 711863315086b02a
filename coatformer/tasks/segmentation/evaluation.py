"""Evaluating a segmenter."""

from pathlib import Path
from typing import Any, ClassVar

from ...data.description import DataSet
from ..openmmlab_base.evaluation import OpenMMLabEvaluation
from .metrics import MaskScores


class SegmentationEvaluation(OpenMMLabEvaluation):
    metric_class = MaskScores
    key_metrics = ("mIoU",)
    image_score_name = "pixel accuracy"
    tta_model: ClassVar = {"type": "SegTTAModel"}

    def create_evaluator(self, dataset: DataSet, annotation_directory: Path) -> dict[str, Any]:
        """A stored model is not scored on a class for which no mask has a value."""
        class_values = zip(*(sample.mask_values or dataset.labels.values or () for sample in dataset.val), strict=True)
        unscored = [i for i, values in enumerate(class_values) if set(values) == {None} and dataset.evaluation_split]
        return {"type": MaskScores.__name__} | ({"unscored_classes": unscored} if unscored else {})

    def convert_metric(self, metric: dict[str, Any]) -> dict[str, Any] | None:
        has_default_arguments = {"iou_metrics": ["mIoU"], **metric} == {"iou_metrics": ["mIoU"], "type": "IoUMetric"}
        return {"type": MaskScores.__name__} if has_default_arguments else None


ADAPTER = SegmentationEvaluation
