"""The centers of the effective receptive fields of a stage's cells.

Padded 3×3 convolutions of stride 2 center cell i on pixel stride · i, and supervised training preserves that.
Distillation from a teacher's feature maps shifts the center by half a cell, so the offset is measured.
"""

from typing import Any

import torch
from torch.nn import functional as F

_IMAGE_SIZE, _PATCH_SIZE, _PROBE_COUNT = 192, 40, 16


@torch.no_grad()
def measure_cell_offsets(network: Any) -> dict[int, float]:
    """For each stride, measure the offset of cell i's center from pixel stride · i, using random color patches."""
    generator, device = torch.Generator().manual_seed(0), next(network.parameters()).device
    starts = 60 + 2 * torch.arange(_PROBE_COUNT) + torch.arange(_PROBE_COUNT) % 2  # spread over the largest cell
    images = torch.zeros(1 + _PROBE_COUNT, 3, _IMAGE_SIZE, _IMAGE_SIZE)  # the first stays blank
    patches = F.interpolate(1.5 * torch.randn(_PROBE_COUNT, 3, 5, 5, generator=generator), _PATCH_SIZE, mode="bicubic")
    for image, patch, start in zip(images[1:], patches, starts.tolist(), strict=True):
        image[:, start : start + _PATCH_SIZE, start : start + _PATCH_SIZE] = patch

    offsets = {}
    for i, feature_maps in enumerate(network.forward_intermediates(images.to(device), intermediates_only=True)):
        stride = network.feature_info[i]["reduction"]
        response = (feature_maps[1:] - feature_maps[0]).square().sum(1).cpu().double()
        response = (
            response - response.flatten(1).median(1).values[:, None, None]
        ).relu() ** 2  # attention changes all cells
        profile = response.sum(1) + response.sum(2)
        centroids = profile @ torch.arange(profile.shape[1]).double() * stride / profile.sum(1)
        offsets[stride] = float(
            (starts + (_PATCH_SIZE - 1) / 2 - centroids).nanmean().nan_to_num().clamp(0, (stride - 1) / 2)
        )
    return offsets
