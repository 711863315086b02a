"""Fitting one layer of a CoAtFormer, so that its output for the feature maps `x` approximates `target`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .regression import Ridge, apply_in_batches, fit_depthwise_filters, sample_patches, sample_rows

_MAX_STD_RATIO = 1.5
_MIN_LAYER_SCALE = 0.02  # a branch with a near-zero initial output must still receive gradients


def fit_downsample(layer: Any, x: Tensor, target: Tensor) -> None:
    patches = sample_patches(x)
    weight, bias = Ridge(patches, sample_rows(target)).solve()
    row_norms = weight.norm(dim=1).clamp(min=1e-6)
    layer.conv.weight.copy_((weight / row_norms[:, None]).view_as(layer.conv.weight))
    calibrate_norm(layer.norm, patches @ layer.conv.weight.flatten(1).T)
    layer.norm.weight.copy_(row_norms * (layer.norm.running_var + layer.norm.eps).sqrt())
    layer.norm.bias.copy_(row_norms * layer.norm.running_mean + bias)


def fit_mlp(residual: Any, x: Tensor, target: Tensor, filtered: Tensor, hidden: Tensor) -> None:
    """Fit a conv encoder or an FFN to the hidden units of a donor block that best predict `target`.

    Args:
        filtered: the output of that block's depthwise convolution, for the channels of `x`.
        hidden: its pre-activations, at the positions of `sample_rows`.
    """
    ffn = getattr(residual.branch, "pointwise", residual.branch)
    mixed = x
    if ffn is not residual.branch:
        residual.branch.depthwise.weight.copy_(fit_depthwise_filters(x, filtered))
        mixed = apply_in_batches(residual.branch.depthwise, x)
    z = calibrate_norm(ffn.norm, sample_rows(mixed))
    weight, bias = Ridge(z, hidden).solve()
    predicted = z @ weight.T
    # A regression shrinks towards the mean, and the GELU would then activate too rarely.
    std_ratio = (hidden.std(0) / predicted.std(0).clamp(min=1e-6)).clamp(max=_MAX_STD_RATIO)
    regression = Ridge(F.gelu(predicted * std_ratio + bias), sample_rows(target) - sample_rows(x))
    unit_indices = regression.select_inputs(ffn.mlp.fc1.out_features)
    _set_mlp(
        residual,
        ffn,
        (weight[unit_indices] * std_ratio[unit_indices, None], bias[unit_indices]),
        regression.solve(unit_indices),
    )


def fit_normalization(residual: Any, x: Tensor, target: Tensor, std: Tensor) -> None:
    """Make an FFN divide each position by its `std`, as a LayerNorm does.

    For a small v, GELU(t + v) − GELU(t − v) is 2 v GELU'(t). So a pair of units scales one channel by a function of t.
    """
    z = calibrate_norm(residual.branch.norm, sample_rows(x))
    std, width = sample_rows(std), z.shape[1]
    t, _ = Ridge(z, -std / (std.std() + 1e-6)).solve()
    v = 0.5 * torch.eye(width, device=x.device)
    extra_weights = 1.5 * torch.randn_like(t).T * t + 0.1 * width**-0.5 * torch.randn_like(
        v
    )  # functions of t alone, nearly
    fc1_parameters = (
        torch.cat([t + v, t - v, extra_weights]),
        torch.cat([t.new_full([2 * width], -0.3), torch.randn_like(t[0])]),
    )
    fc2_parameters = Ridge(F.gelu(F.linear(z, *fc1_parameters)), sample_rows(target) - sample_rows(x)).solve()
    _set_mlp(residual, residual.branch, fc1_parameters, fc2_parameters)


def initialize_attention(residual: Any, x: Tensor) -> None:
    """Initialize ESA as average pooling, and Wm to zero. A regression would overfit: an image has one context."""
    attention, esa = residual.branch, residual.branch.esa
    calibrate_norm(attention.norm, sample_rows(x))
    esa.global_token.mul_(0.1)
    esa.value.weight.mul_(0.5)
    esa.value.bias.fill_(1)
    for layer in (esa.key, esa.out):
        torch.nn.init.eye_(layer.weight)
    attention.merge.weight.zero_()
    residual.scale.fill_(0.5)


def calibrate_norm(norm: Any, rows: Tensor) -> Tensor:
    """Set a BatchNorm's running statistics to those of `rows`, and return the normalized `rows`."""
    norm.running_mean.copy_(rows.mean(0))
    norm.running_var.copy_(rows.var(0, correction=0))
    return (rows - norm.running_mean) * (norm.running_var + norm.eps).rsqrt()


def _set_mlp(
    residual: Any, ffn: Any, fc1_parameters: tuple[Tensor, Tensor], fc2_parameters: tuple[Tensor, Tensor]
) -> None:
    """The norm and the layer scale absorb the matrices' magnitudes, so that one learning rate suits all of them.

    Hidden units beyond those of `fc1_parameters` keep their random input weights, and get zero output weights.
    """
    (weight, bias), fc1 = fc1_parameters, ffn.mlp.fc1
    gain = weight.norm(dim=1).mean().clamp(min=1e-6)
    ffn.norm.weight.fill_(gain)
    fc1.weight[: len(weight)], fc1.bias[: len(bias)] = weight / gain, bias
    _set_output(residual, ffn.mlp.fc2, F.pad(fc2_parameters[0], (0, fc1.out_features - len(weight))), fc2_parameters[1])


def _set_output(residual: Any, layer: Any, weight: Tensor, bias: Tensor) -> None:
    residual.scale.copy_(weight.norm(dim=1).clamp(min=_MIN_LAYER_SCALE))
    layer.weight.copy_(weight / residual.scale[:, None])
    layer.bias.copy_(bias / residual.scale)
