"""Layer-by-layer grafting. Each layer is fitted on the fitted layers' output, so it corrects their errors."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timm.models import ConvNeXt
from torch import Tensor

from ..models import CoAtFormer, CompositeAttention, ConvEncoder
from ..models.growth import infer_width_and_depths
from .first_stage import fit_first_stage
from .layers import calibrate_norm, fit_downsample, fit_mlp, fit_normalization, initialize_attention
from .regression import Ridge, apply_in_batches, sample_rows, select_informative_columns

logger = logging.getLogger(__name__)


def can_graft(network: Any, donor: Any) -> bool:
    """Whether `donor` is a ConvNeXt, and `network` a CoAtFormer with the paper's blocks and the same strides."""
    if not (isinstance(network, CoAtFormer) and isinstance(donor, ConvNeXt)):
        return False
    if 0 in infer_width_and_depths(network.state_dict())[1]:
        return False
    block = dict(network.get_submodule("stages.0.blocks.0").named_children())
    branch_types = [type(getattr(block.get(name), "branch", None)) for name in ("encoder", "attention")]
    strides = [[stage["reduction"] for stage in model.feature_info] for model in (network, donor)]
    return branch_types == [ConvEncoder, CompositeAttention] and strides[0] == strides[1]


@torch.no_grad()
def graft(network: Any, donor: Any, images: Tensor, to_donor_input: Callable[[Tensor], Tensor] = lambda x: x) -> None:
    """Initialize `network` in place to approximate `donor` on inputs distributed like `images`.

    Args:
        images: normalized for `network`.
        to_donor_input: converts from that normalization to the donor's.
    """
    stride = network.feature_info[-1]["reduction"]  # CoAtFormer rounds feature sizes up, and ConvNeXt down
    images = images[..., : images.shape[2] // stride * stride, : images.shape[3] // stride * stride]

    def run_donor_first_stage(x: Tensor) -> Tensor:
        return donor.stages[0](donor.stem(to_donor_input(x)))

    network.eval()
    logger.info("Grafting stage 1 of %d, on %d crops.", len(network.stages), len(images))
    fit_first_stage(network, run_donor_first_stage, donor.stages[1], images)
    features = apply_in_batches(lambda x: network.stages[0](network.stem(x)), images)
    donor_features = apply_in_batches(run_donor_first_stage, images)
    for i in range(1, len(network.stages)):
        logger.info("Grafting stage %d of %d.", i + 1, len(network.stages))
        normalize = i + 1 < len(network.stages)
        features, donor_features = _graft_stage(network.stages[i], donor.stages[i], features, donor_features, normalize)
    calibrate_norm(network.norm, sample_rows(features))
    if network.num_classes:
        # The donor normalizes its pooled features. CoAtFormer's head is linear, and treats their std as constant.
        std = donor_features.mean((2, 3)).std(1, keepdim=True)
        features = network.norm(features)
        # Regress on the feature maps, which have many more rows than the pooled features.
        weight, bias = Ridge(sample_rows(features), sample_rows(donor_features)).solve()
        logits = donor.forward_head(torch.addmm(bias, features.mean((2, 3)), weight.T)[..., None, None])
        weight, bias = Ridge(network.forward_head(features, pre_logits=True), logits * std / std.mean()).solve()
        network.head.fc.weight.copy_(weight)
        network.head.fc.bias.copy_(bias)


def _graft_stage(stage: Any, donor: Any, x: Tensor, donor_input: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    """Fit `stage`, and return its output and the donor's. With `normalize`, it also applies the donor's next LayerNorm.

    The stage's channels match the donor's most informative ones, at unit RMS. The last holds the standard deviation σ
    by which the donor's next LayerNorm divides. BatchNorm cannot divide by it, but σ GELU(p / σ + b) is close to
    GELU(p + σ b), which takes σ as one more input. A block's output is then σ times too large, which costs little.
    """
    donor_states = [apply_in_batches(donor.downsample, donor_input)]
    for block in donor.blocks:
        donor_states.append(apply_in_batches(block, donor_states[-1]))
    stds = [
        apply_in_batches(lambda x, block=block: block.conv_dw(x).std(1, keepdim=True), state)  # type: ignore[misc]
        for block, state in zip(donor.blocks, donor_states, strict=False)
    ] + [donor_states[-1].std(1, keepdim=True)]
    stds = [std / std.mean() for std in stds]
    channel_indices = select_informative_columns(sample_rows(donor_states[-1]), stage.downsample.conv.out_channels - 1)
    rms = sample_rows(donor_states[-1]).square().mean(0).sqrt().clamp(min=1e-6)[channel_indices].view(-1, 1, 1)

    def select_channels(features: Tensor, donor_index: int) -> Tensor:
        selected = torch.cat([features[:, channel_indices] / rms, stds[donor_index]], 1)
        return selected.contiguous(memory_format=torch.channels_last)

    fit_downsample(stage.downsample, x, select_channels(donor_states[0], 0))
    x = apply_in_batches(stage.downsample, x)
    current_index = None
    for residual, donor_index, target_index in _assign_donor_blocks(stage.blocks, len(donor.blocks)):
        if isinstance(residual.branch, CompositeAttention):
            initialize_attention(residual, x)
            continue
        if donor_index != current_index:
            order = torch.randperm(len(x))  # so that each donor block is fitted at other positions
            x = x[order]
            for features in (*donor_states, *stds):
                features.copy_(features[order])
            current_index, donor_block = donor_index, donor.blocks[donor_index]
            filtered = apply_in_batches(donor_block.conv_dw, donor_states[donor_index])
            hidden = _compute_preactivations(donor_block, sample_rows(filtered)) * sample_rows(stds[donor_index])
            filtered = select_channels(filtered, donor_index)
        target = select_channels(donor_states[target_index], target_index)
        if normalize and residual is stage.blocks[-1].ffn:
            gain = sample_rows(stds[-1]).quantile(0.9) / stds[-1]  # mostly above the shortcut's 1
            fit_normalization(residual, x, target * gain, stds[-1])
        else:
            fit_mlp(residual, x, target, filtered, hidden)
        x = apply_in_batches(residual, x)
    return x, donor_states[-1]


def _assign_donor_blocks(blocks: Any, donor_depth: int) -> Iterator[tuple[Any, int, int]]:
    """Yield each residual branch, the index of its source donor block, and that of its target state."""
    depth = len(blocks)
    for i, block in enumerate(blocks):
        if depth >= donor_depth:
            # Of the blocks that share a donor block, the last fits it, and the others estimate its σ.
            donor_index = i * donor_depth // depth
            yield from ((residual, donor_index, (i + 1) * donor_depth // depth) for residual in block)
        else:
            first, second, following = (j * donor_depth // (2 * depth) for j in range(2 * i, 2 * i + 3))
            donor_indices = (first, second, second, max(second, following - 1))
            yield from ((residual, index, index + 1) for residual, index in zip(block, donor_indices, strict=True))


def _compute_preactivations(block: Any, rows: Tensor) -> Tensor:
    """A ConvNeXt block's GELU input. Its MLP consists of convolutions or of linear layers."""
    return block.mlp.fc1(block.norm(rows[..., None, None] if block.use_conv_mlp else rows)).flatten(1)
