"""Adaptive pooling in a form that exports to ONNX with dynamic input sizes."""

import torch
from torch import Tensor, nn


def replace_adaptive_pools(module: nn.Module) -> None:
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.AdaptiveAvgPool2d) and isinstance(layer.output_size, int) and layer.output_size > 1:
            module.set_submodule(name, DynamicAdaptiveAvgPool(layer.output_size))


class DynamicAdaptiveAvgPool(nn.Module):
    """`nn.AdaptiveAvgPool2d` as two matmuls. ONNX has no adaptive pooling, and would fix UperNet's input size."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, x: Tensor) -> Tensor:
        return self._build_averaging_matrix(x.shape[2]) @ x @ self._build_averaging_matrix(x.shape[3]).T

    def _build_averaging_matrix(self, length: int) -> Tensor:
        """(bins, length). A bin averages every position that it overlaps."""
        starts, positions = torch.arange(self.bins)[:, None] * length, torch.arange(length) * self.bins
        is_in_bin = ((positions + self.bins > starts) & (positions < starts + length)).float()
        return is_in_bin / is_in_bin.sum(1, keepdim=True)
