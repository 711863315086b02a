"""The preprocessing of a detector or a segmenter: the test pipeline and data preprocessor that its spec describes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ...errors import UsageError
from ...runtime.arrays import Array, ArrayBackend, Shape
from ...weights.spec import ModelSpec
from ...weights.tiling import Tiling, scale_size
from ..base.processing import Processor

Metainfo = dict[str, Any]
"""The geometry of an input under OpenMMLab's names: `ori_shape`, `img_shape`, `scale_factor` and the padding."""
PreprocessFn = Callable[[Image.Image], tuple[Array, Metainfo]]
"""Returns the network's input (1, 3, height, width) for an RGB image."""

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "area", "lanczos")


@dataclass
class OpenMMLabProcessor(Processor):
    """`backend` suits the arrays that `preprocess_image` returns and `network` takes."""

    spec: ModelSpec
    preprocess_image: PreprocessFn
    network: Any
    tiling: Tiling | None
    backend: ArrayBackend


class ImagePreprocessor:
    """A `PreprocessFn` that resizes, normalizes and pads."""

    def __init__(self, spec: ModelSpec, backend: ArrayBackend) -> None:
        self.spec, self.backend, self.settings = spec, backend, spec.preprocessing
        interpolation = self.settings.get("interpolation", "bilinear")
        if interpolation not in _INTERPOLATIONS or not (spec.size or "static_shape" in self.settings):
            raise UsageError(f"the model's preprocessing needs a scale and a known interpolation: {self.settings}")
        self.mean, self.std = (
            backend.from_numpy(np.array(self.settings.get(key) or default, np.float32).reshape(-1, 1, 1))
            for key, default in (("mean", 0), ("std", 1))
        )

    def __call__(self, image: Image.Image) -> tuple[Array, Metainfo]:
        pixels = resize_pixels(np.asarray(image), self.settings, self.backend)
        planes = self.backend.to_float_planes(pixels[..., ::-1].copy() if self.spec.is_bgr else pixels)
        planes -= self.mean
        planes /= self.std
        shape = pixels.shape[0], pixels.shape[1]
        inputs = self.backend.pad_to_shape(planes[None], self._compute_padded_shape(shape), self.spec.pad_value)
        return inputs, create_metainfo((image.height, image.width), shape, inputs.shape[2:])

    def _compute_padded_shape(self, shape: Shape) -> Shape:
        segmenter_padding = self.settings.get("test_cfg") or {}
        min_height, min_width = segmenter_padding.get("size") or shape
        divisor = self.settings.get("pad_size_divisor") or segmenter_padding.get("size_divisor") or 1
        return round_up_shape((max(shape[0], min_height), max(shape[1], min_width)), divisor)


def resize_pixels(pixels: np.ndarray, settings: dict[str, Any], backend: ArrayBackend) -> np.ndarray:
    """`settings` has the `RESIZE_KEYS` of a spec's preprocessing."""
    height, width = pixels.shape[:2]
    if "factor" in settings:
        return backend.resize_pixels(pixels, scale_size((width, height), settings["factor"]), "area")
    static_shape = settings.get("static_shape")
    max_width, max_height = static_shape[::-1] if static_shape else settings["scale"]
    size = max_width, max_height
    if settings.get("keep_ratio"):
        if not static_shape:  # `scale` limits the long and the short side
            max_width, max_height = sorted(size, reverse=width > height)
        factor = min(max_width / width, max_height / height)
        size = max(1, int(width * factor + 0.5)), max(1, int(height * factor + 0.5))
    return backend.resize_pixels(pixels, size, settings.get("interpolation", "bilinear"))


def round_up_shape(shape: Shape, divisor: int) -> Shape:
    return shape[0] + -shape[0] % divisor, shape[1] + -shape[1] % divisor


def create_metainfo(original_shape: Shape, resized_shape: Shape, padded_shape: Shape) -> Metainfo:
    return {
        "ori_shape": original_shape,
        "img_shape": resized_shape,
        "scale_factor": (resized_shape[1] / original_shape[1], resized_shape[0] / original_shape[0]),
        "batch_input_shape": tuple(padded_shape),
        "pad_shape": tuple(padded_shape),
        "img_padding_size": (0, padded_shape[1] - resized_shape[1], 0, padded_shape[0] - resized_shape[0]),
    }
