"""The input region of an MMDetection or MMSegmentation model."""

from typing import Any

from PIL import Image
from torch import Tensor

from ..base.explain import ExplainAdapter


class OpenMMLabExplain(ExplainAdapter):
    def compute_input_box(self, image: Image.Image, inputs: Tensor, samples: Any) -> tuple[float, ...]:
        """OpenMMLab pads on the right and at the bottom."""
        x_scale, y_scale = samples[0].scale_factor
        return 0, 0, inputs.shape[3] / x_scale, inputs.shape[2] / y_scale
