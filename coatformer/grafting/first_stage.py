"""The stem and the first stage, by gradient descent.

A ConvNeXt's first block normalizes local contrast, which varies twentyfold. No linear fit captures that, and these
layers are small enough to be trained from random weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..muon import BatchedMuon
from .regression import apply_in_batches

_CROP_SIZE, _BATCH_SIZE, _LEARNING_RATE = 64, 8, 2e-2


def fit_first_stage(
    network: Any, donor_first_stage: Callable[[Tensor], Tensor], donor_second_stage: Any, images: Tensor
) -> None:
    """Train the stem and the first stage to match the input of `donor_second_stage` and, with more weight, its output.

    `donor_first_stage` includes the donor's stem. There is one optimizer step for every two images.
    """
    step_count = len(images) // 2 + 1

    def compute_targets(crops: Tensor) -> Tensor:
        stage_input = donor_second_stage.downsample(donor_first_stage(crops))
        return torch.stack([stage_input, normalize_channels(donor_second_stage.blocks(stage_input))], 1)

    sample = apply_in_batches(compute_targets, _sample_crops(images, 32 * _BATCH_SIZE))
    std, mean = torch.std_mean(sample, (0, 3, 4), keepdim=True)
    std += 1e-6
    readout = nn.Conv2d(network.feature_info[0]["num_chs"], sample.shape[2], 3, 2, 1, device=images.device)
    model = nn.Sequential(network.stem, network.stages[0], readout).train()
    for block in network.stages[0].blocks:
        for residual in (block.encoder, block.local, block.ffn):
            residual.scale.fill_(0.5)
    optimizer = BatchedMuon(model.parameters(), _LEARNING_RATE)
    for step in range(step_count):
        crops = _sample_crops(images, _BATCH_SIZE)
        targets = compute_targets(crops)
        with torch.enable_grad():
            stage_input = model(crops) * std[:, 0] + mean[:, 0]
            errors = (
                torch.stack([stage_input, normalize_channels(donor_second_stage.blocks(stage_input))], 1) - targets
            ) / std
            (0.3 * errors[:, 0].square().mean() + errors[:, 1].square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 10, 1 - step / step_count)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def normalize_channels(features: Tensor) -> Tensor:
    """LayerNorm over the channels of (b, c, h, w), without affine parameters."""
    return F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)


def _sample_crops(images: Tensor, count: int) -> Tensor:
    crop_size = min(_CROP_SIZE, *images.shape[2:])
    upper_bounds = (len(images), images.shape[2] - crop_size + 1, images.shape[3] - crop_size + 1)
    offsets = zip(*(torch.randint(end, [count]).tolist() for end in upper_bounds), strict=True)
    crops = torch.stack([images[i, :, top : top + crop_size, left : left + crop_size] for i, top, left in offsets])
    return crops.contiguous(memory_format=torch.channels_last)
