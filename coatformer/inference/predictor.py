"""A stored model, ready for images."""

import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np
from PIL import Image

from ..data.images import as_image
from ..errors import NonFiniteError, UsageError, translate_import_errors
from ..tasks.prediction import Prediction
from ..tasks.registry import get_adapter_class
from .inputs import read_input_image
from .processors import load_processor
from .thresholds import Thresholds

if TYPE_CHECKING:
    from torch import Tensor

_ImageWithoutTensor: TypeAlias = Image.Image | np.ndarray | bytes | bytearray | memoryview | str | Path
ImageInput: TypeAlias = "_ImageWithoutTensor | Tensor"


class Predictor:
    """`Predictor(MODEL)(image)` returns a `Prediction`, from the same pixels and pipeline as `coatformer test`.

    Args:
        threshold: for every class or by class name, instead of those that validation chose.
        size: replaces the model's own input size, and disables its tiling.
        config: the config file of a model whose heads are not those of a shipped recipe.
    """

    @translate_import_errors()
    def __init__(
        self,
        model: str | Path,
        device: str | None = None,
        threshold: Thresholds | None = None,
        *,
        size: int | None = None,
        config: str | Path | None = None,
    ) -> None:
        self.model = load_processor(model, device, threshold, size, config)
        self.spec = self.model.spec

    @overload
    def __call__(self, images: ImageInput) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, images: Iterable[ImageInput]) -> list[Prediction]: ...
    def __call__(self, images: Any) -> Prediction | list[Prediction]:
        """Predict a path, a file's bytes, a PIL image, an RGB array (h, w, 3) or a tensor (3, h, w).

        An iterable of them, or a tensor (n, 3, h, w), returns a list. Only one batch is decoded at a time.
        """
        if not _is_collection(images):
            image, name = self._load_image(images, "the image")
            return self.predict_batch([image], [name])[0]
        predictions = []
        loaded_images = (self._load_image(image, f"image {i}") for i, image in enumerate(images))
        while batch := list(islice(loaded_images, self.model.max_batch_size)):
            predictions += self.predict_batch([image for image, _ in batch], [name for _, name in batch])
        return predictions

    def predict_batch(self, images: Sequence[Image.Image], names: Sequence[object]) -> list[Prediction]:
        """Predict decoded RGB images. `names` are for error messages."""
        try:
            return self.model.predict_images(images)
        except NonFiniteError:
            if len(images) == 1:
                raise NonFiniteError(names[0]) from None
            return [self.predict_batch([image], [name])[0] for image, name in zip(images, names, strict=True)]

    def draw(self, images: Any, predictions: Any) -> Any:
        """Draw a prediction on its image. Two iterables return a list."""
        if _is_collection(images):
            return [self.draw(*pair) for pair in zip(images, predictions, strict=True)]
        if not self.spec.labels.names:
            raise UsageError("a backbone gives embeddings, and there is nothing to draw")
        outputs = get_adapter_class(self.spec.task, "outputs")(self.spec)
        return outputs.draw_prediction(self._load_image(images, "the image")[0], predictions)

    @translate_import_errors()
    def _load_image(self, image: Any, default_name: str) -> tuple[Image.Image, str]:
        """Return a copy in RGB, and its name for error messages."""
        pixels = self.spec.pixels
        if isinstance(image, str | Path):
            return read_input_image(image, pixels), str(image)
        if isinstance(image, bytes | bytearray | memoryview):
            return read_input_image(default_name, pixels, bytes(image)), default_name
        if _is_tensor(image):
            tensor = image.float() if image.is_floating_point() else image  # NumPy has no bfloat16
            is_channels_first = tensor.ndim == 3 and len(tensor) in (1, 3, 4)
            image = (tensor.permute(1, 2, 0) if is_channels_first else tensor).numpy(force=True)
        return as_image(image, pixels), getattr(image, "filename", "") or default_name


def _is_tensor(value: object) -> bool:
    """Unless the caller has imported PyTorch, there are no tensors."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_collection(images: Any) -> bool:
    if _is_tensor(images):
        return images.ndim == 4
    return isinstance(images, Iterable) and not isinstance(images, _ImageWithoutTensor)
