"""The kernels of `arrays.py` for PyTorch tensors on one device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .arrays import ArrayBackend, Shape, resize_with_opencv


class TorchBackend(ArrayBackend):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def from_numpy(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def to_numpy(self, values: Tensor) -> np.ndarray:
        return (values.float() if values.is_floating_point() else values).numpy(force=True)  # NumPy has no bfloat16

    def resize_pixels(self, pixels: np.ndarray, size: tuple[int, int], interpolation: str) -> np.ndarray:
        return resize_with_opencv(pixels, size, interpolation)

    def to_float_planes(self, pixels: np.ndarray) -> Tensor:
        return self.from_numpy(pixels).permute(2, 0, 1).contiguous().float()

    def to_vectors(self, planes: Tensor) -> Tensor:
        return planes.permute(1, 2, 0).contiguous().flatten(0, 1)

    def allocate_like(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        return values.new_empty(shape)

    def compute_argmax(self, values: Tensor) -> Tensor:
        return values.movedim(0, -1).max(-1).indices.byte()  # faster than `argmax` on a CPU

    def compute_softmax(self, values: Tensor, axis: int) -> Tensor:
        return values.float().softmax(axis)

    def compare_greater(self, values: Tensor, threshold: float) -> Tensor:
        return (values > threshold).byte()

    def find_nonzero(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.nonzero(as_tuple=True)

    def take_rows(self, values: Tensor, indices: Tensor) -> Tensor:
        return values.index_select(0, indices)

    def interpolate(self, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        return first.lerp_(second, weights.to(first.dtype))

    def resize_bilinear(self, planes: Tensor, shape: Shape, align_corners: bool) -> Tensor:
        batch = planes[None].contiguous(memory_format=torch.channels_last)
        return F.interpolate(batch, shape, mode="bilinear", align_corners=align_corners)[0]

    def resize_nearest(self, plane: Tensor, shape: Shape) -> Tensor:
        return F.interpolate(plane[None, None], shape, mode="nearest-exact")[0, 0]
