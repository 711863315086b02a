"""The inference job: a stored model in PyTorch, and its connection to the task's `Processor`."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from ...runtime.torch_arrays import TorchBackend
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ..prediction import Prediction
from .processing import Processor


class InferenceModel(ABC):
    """`module` is the PyTorch module."""

    processor_class: ClassVar[type[Processor]]
    max_batch_size: ClassVar[int] = 1

    def __init__(self, spec: ModelSpec, module: Any) -> None:
        self.spec, self.module, self.backend = spec, module, TorchBackend(torch.device("cpu"))

    @classmethod
    @abstractmethod
    def build(cls, stored: StoredModel, input_spec: ModelSpec, device: torch.device) -> "InferenceModel":
        """Build the model from `input_spec`, which is `stored.spec` at the requested size. No weights are loaded."""

    @classmethod
    def from_stored(cls, stored: StoredModel, size: int | None, device: torch.device) -> "InferenceModel":
        """`size` replaces the stored input size, and disables tiling."""
        spec = stored.require_buildable_spec()
        if size is not None:
            cls.validate_input_size(size)
        model = cls.build(stored, spec.with_size(size) if size else spec, device)
        model.load_weights(stored, device)
        return model

    @classmethod
    def validate_input_size(cls, size: int) -> None:
        cls.processor_class.validate_input_size(size)

    @property
    @abstractmethod
    def backbone(self) -> Any:
        """The module whose `net` is the timm network."""

    @property
    def has_fixed_size(self) -> bool:
        return False

    @abstractmethod
    def load_weights(self, stored: StoredModel, device: torch.device) -> None:
        """Load weights that must match in every tensor, move the module to `device`, and set evaluation mode."""

    @abstractmethod
    def create_processor(self, spec: ModelSpec) -> Processor:
        """Fold the module for prediction with the thresholds of `spec`. Export and Grad-CAM use it without this."""

    @abstractmethod
    def preprocess_images(self, *images: Image.Image) -> tuple[Tensor, Any]:
        """Return the network's input (images, 3, h, w) for RGB images, and mmengine's data samples if it has any."""

    @staticmethod
    @abstractmethod
    def convert_output(output: Any, spec: ModelSpec) -> Prediction:
        """Convert what an evaluation loop's model returns for one image."""
