"""The explain job: what Grad-CAM differentiates, and where its maps lie in the image."""

from abc import ABC, abstractmethod
from typing import Any

from PIL import Image
from torch import Tensor

GradCamTarget = tuple[int, Tensor] | None  # a class index and its score; None if the model has nothing to explain


class ExplainAdapter(ABC):
    def __init__(self, model: Any) -> None:
        """`model` is the same task's `InferenceModel`."""
        self.model = model

    @abstractmethod
    def compute_gradcam_target(self, inputs: Tensor, samples: Any, class_index: int | None) -> GradCamTarget:
        """Run the model. If `class_index` is None, the prediction selects the class."""

    @abstractmethod
    def compute_input_box(self, image: Image.Image, inputs: Tensor, samples: Any) -> tuple[float, ...]:
        """Return the region of `image` that `inputs` covers: left, top, right and bottom."""
