"""Evaluating a detector."""

from pathlib import Path
from typing import Any, ClassVar

from ...data.description import DataSet
from ...errors import UsageError
from ..openmmlab_base.evaluation import OpenMMLabEvaluation
from ..openmmlab_base.inference import PredictFn
from .data import GROUND_TRUTH_FILE
from .inference import ExportedDetector
from .metrics import CocoScores

_OUTPUT_ARGUMENTS = ("format_only", "outfile_prefix")


class DetectionEvaluation(OpenMMLabEvaluation):
    metric_class = CocoScores
    key_metrics = ("segm_mAP", "bbox_mAP")
    image_score_name = "F1 of the confident detections"
    tta_model: ClassVar = {
        "type": "DetTTAModel",
        "tta_cfg": {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100},
    }

    @property
    def dump_metric_type(self) -> str:
        is_exported = self.cfg.model.type == ExportedDetector.__name__
        return "DumpResults" if self.config.tiling or is_exported else "DumpDetResults"

    def create_evaluator(self, dataset: DataSet, annotation_directory: Path) -> dict[str, Any]:
        if keys := [key for key in self.config.overrides if key.rpartition(".")[2] in _OUTPUT_ARGUMENTS]:
            raise UsageError(
                f"{keys[0]} needs the ids of an annotation file, and --data numbers the images anew. Without --data, "
                "name that file as test_dataloader.dataset.ann_file and test_evaluator.ann_file."
            )
        return {
            "type": CocoScores.__name__,
            "ann_file": str(annotation_directory / GROUND_TRUTH_FILE),
            "metric": ["bbox", "segm"] if dataset.has_outlines and self.config.has_masks else ["bbox"],
            "fit_to_crowds": True,
        }

    def convert_metric(self, metric: dict[str, Any]) -> dict[str, Any] | list[dict[str, Any]] | None:
        iou_types = metric.get("metric", "bbox")
        iou_types = [iou_types] if isinstance(iou_types, str) else iou_types
        output_kwargs = {key: metric[key] for key in _OUTPUT_ARGUMENTS if key in metric}
        has_default_arguments = metric.keys() - {"metric", "classwise", *output_kwargs} == {"type", "ann_file"}
        if has_default_arguments and metric["type"] == "CocoMetric" and set(iou_types) <= {"bbox", "segm"}:
            converted = {"type": CocoScores.__name__, "ann_file": metric["ann_file"], "metric": iou_types}
            if metric.get("classwise") and not output_kwargs:
                return [converted, metric]  # CocoMetric logs the class table
            return converted | output_kwargs
        return None

    def create_tta_overrides(self) -> dict[str, Any]:
        if self.config.has_masks:
            raise UsageError("--tta is for segmenters and box-only detectors: mmdet cannot merge masks")
        return super().create_tta_overrides()

    def create_predict_fn(self, model: Any, split: str, thresholds: list[float] | None = None) -> PredictFn | None:
        return super().create_predict_fn(model, split)  # AP also counts the detections below the thresholds


ADAPTER = DetectionEvaluation
