"""Grad-CAM for a classifier."""

from typing import Any

from PIL import Image
from torch import Tensor

from ...weights.center_crop import CenterCropTransform
from ..base.explain import ExplainAdapter, GradCamTarget


class ClassificationExplain(ExplainAdapter):
    def compute_gradcam_target(self, inputs: Tensor, samples: Any, class_index: int | None) -> GradCamTarget:
        """The logit of the class, by default of the predicted one."""
        (logits,) = self.model.backbone(inputs)
        class_index = int(logits.argmax()) if class_index is None else class_index
        return class_index, logits[class_index]

    def compute_input_box(self, image: Image.Image, inputs: Tensor, samples: Any) -> tuple[float, ...]:
        return CenterCropTransform(**self.model.spec.preprocessing).compute_crop_box(image.size)


ADAPTER = ClassificationExplain
