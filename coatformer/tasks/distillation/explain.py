"""A backbone has attention maps, but no class for Grad-CAM."""

from typing import Any

from torch import Tensor

from ..base.explain import GradCamTarget
from ..classification.explain import ClassificationExplain


class BackboneExplain(ClassificationExplain):
    def compute_gradcam_target(self, inputs: Tensor, samples: Any, class_index: int | None) -> GradCamTarget:
        self.model.backbone(inputs)
        return None


ADAPTER = BackboneExplain
