"""Training a detector."""

from typing import Any

from ...weights.templates import find_template_kind
from ..openmmlab_base.training import OpenMMLabTraining
from .adjustments import keep_boxes_in_float32, optimize_for_cpu, vectorize_iou_calculator


class DetectionTraining(OpenMMLabTraining):
    min_batch_size = 1
    has_constant_input_size = False

    @property
    def is_accurate_in_bfloat16(self) -> bool:
        return find_template_kind(self.cfg.model.type) is not None

    def prepare_model(self, model: Any) -> None:
        keep_boxes_in_float32(model)
        vectorize_iou_calculator(model)
        optimize_for_cpu(model)


ADAPTER = DetectionTraining
