"""The array kernels of pre- and post-processing, in NumPy. `torch_arrays.py` has the same ones for tensors.

Code that uses only these, indexing and arithmetic runs without PyTorch for an ONNX file, and on the model's device
otherwise.
"""

from typing import Any

import numpy as np

from .resampling import compute_linear_positions, resize_area, resize_linear

Array = Any  # a NumPy array or a PyTorch tensor
Shape = tuple[int, int]  # height and width


class ArrayBackend:
    def from_numpy(self, values: np.ndarray) -> Array:
        return values

    def to_numpy(self, values: Array) -> np.ndarray:
        return values

    def resize_pixels(self, pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
        """Resize uint8 pixels (height, width, 3) to `size`, which is (width, height), as `mmcv.imresize` does."""
        height, width = pixels.shape[:2]
        if size == (width, height):
            return pixels
        if interpolation == "bilinear":
            return resize_linear(pixels, size)
        if interpolation == "area":
            return resize_area(pixels, size)
        return resize_with_opencv(pixels, size, interpolation)

    def to_float_planes(self, pixels: np.ndarray) -> Array:
        """Convert uint8 pixels (height, width, 3) to contiguous float32 (3, height, width)."""
        return pixels.transpose(2, 0, 1).astype(np.float32, order="C")

    def to_vectors(self, planes: Array) -> Array:
        """Convert (channels, height, width) to contiguous (height · width, channels)."""
        return np.ascontiguousarray(planes.reshape(len(planes), -1).T)

    def allocate_like(self, values: Array, shape: tuple[int, ...]) -> Array:
        return np.empty(shape, values.dtype)

    def pad_to_shape(self, values: Array, shape: Shape, fill: float) -> Array:
        """Pad the last two axes on the right and at the bottom."""
        if tuple(values.shape[-2:]) == tuple(shape):
            return values
        padded = self.allocate_like(values, (*values.shape[:-2], *shape))
        height, width = values.shape[-2:]
        padded[..., :height, :width], padded[..., height:, :], padded[..., :height, width:] = values, fill, fill
        return padded

    def compute_argmax(self, values: Array) -> Array:
        """Along the first axis, as uint8."""
        return values.argmax(0).astype(np.uint8)

    def compute_softmax(self, values: Array, axis: int) -> Array:
        exponentials = np.exp(values - values.max(axis, keepdims=True))
        exponentials /= exponentials.sum(axis, keepdims=True)
        return exponentials

    def compare_greater(self, values: Array, threshold: float) -> Array:
        """As uint8."""
        return (values > threshold).view(np.uint8)

    def find_nonzero(self, values: Array) -> tuple[Array, ...]:
        return np.divmod(np.flatnonzero(values), values.shape[1])

    def take_rows(self, values: Array, indices: Array) -> Array:
        return values.take(indices, 0)

    def interpolate(self, first: Array, second: Array, weights: Array) -> Array:
        """Return `first + weights * (second - first)`. Either argument may be overwritten."""
        second -= first
        second *= weights
        second += first
        return second

    def resize_bilinear(self, planes: Array, shape: Shape, align_corners: bool) -> Array:
        """Resize float (channels, height, width)."""
        for axis in (2, 1):
            if planes.shape[axis] != shape[axis - 1]:
                first, second, weights = compute_linear_positions(planes.shape[axis], shape[axis - 1], align_corners)
                weights = weights[:, None] if axis == 1 else weights
                planes = self.interpolate(planes.take(first, axis), planes.take(second, axis), weights)
        return planes

    def resize_nearest(self, plane: Array, shape: Shape) -> Array:
        """Resize uint8 (height, width), as PyTorch's `nearest-exact` does."""
        for axis in (1, 0):
            length = plane.shape[axis]
            coordinates = (np.arange(shape[axis]) + 0.5) * float(np.float32(length / shape[axis]))
            plane = plane.take(coordinates.astype(np.float32).astype(np.int64), axis, mode="clip")
        return plane


def resize_with_opencv(pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
    import cv2  # NumPy has the interpolations of the shipped recipes

    flags = {
        "nearest": cv2.INTER_NEAREST,
        "bilinear": cv2.INTER_LINEAR,
        "bicubic": cv2.INTER_CUBIC,
        "area": cv2.INTER_AREA,
        "lanczos": cv2.INTER_LANCZOS4,
    }
    return cv2.resize(pixels, size, interpolation=flags[interpolation])
