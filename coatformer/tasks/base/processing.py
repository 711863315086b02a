"""The processing job: the pre- and post-processing around a network, for PyTorch models and ONNX files alike.

Nothing that this job imports may need more than NumPy and Pillow.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from PIL import Image

from ...errors import UsageError, require_integer
from ...weights.onnx_network import OnnxNetwork
from ...weights.spec import VALID_SIZES, ModelSpec
from ..prediction import Prediction


class Processor(ABC):
    min_input_size: ClassVar[int] = 32
    max_batch_size: ClassVar[int] = 1
    """More than 1 only if batches are not padded, because the attention would pool over the padding."""
    default_threshold: ClassVar[float] = 0
    """For the classes that `--threshold` does not name, if the model has no thresholds."""

    spec: ModelSpec

    @classmethod
    @abstractmethod
    def from_onnx(cls, network: OnnxNetwork, spec: ModelSpec) -> "Processor":
        """`spec` is that of `network`, with the requested size and thresholds."""

    @classmethod
    def validate_input_size(cls, size: int) -> None:
        require_integer("--size", size, VALID_SIZES)
        if size < cls.min_input_size:
            raise UsageError(f"this model needs a --size of {cls.min_input_size} or more, not {size}")

    @staticmethod
    def list_threshold_classes(spec: ModelSpec) -> list[str]:
        """Return the names of the classes whose threshold has an effect."""
        return spec.labels.names

    @abstractmethod
    def predict_images(self, images: Sequence[Image.Image]) -> list[Prediction]:
        """Predict RGB images. Raises `NonFiniteError` if an output is not finite."""
