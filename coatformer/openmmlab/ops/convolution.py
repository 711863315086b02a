"""Deformable convolution (Dai et al. 2017), its modulated form (Zhu et al. 2019), and masked convolution.

mmcv and torchvision lay out offsets and masks alike, and torchvision reads the numbers of groups from the shapes.
`columns` and `ones` are empty workspace tensors that mmcv keeps for one forward and backward pass.
"""

from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from .gradients import fill_gradients, upcast_to_fp32


def deform_conv_forward(
    x: Tensor, weight: Tensor, offset: Tensor, output: Tensor, _columns: Tensor, _ones: Tensor, **options: Any
) -> None:
    output.copy_(_compute_deform_conv(options, x, offset, weight))


def deform_conv_backward_input(
    x: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_x: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **options: Any,
) -> None:
    """torchvision computes all three gradients at once, so `columns` caches the weight's for mmcv's next call."""
    gradients = [grad_x, grad_offset, columns.resize_as_(weight)]
    fill_gradients(gradients, partial(_compute_deform_conv, options), [x, offset, weight], grad_output)


def deform_conv_backward_parameters(
    x: Tensor, offset: Tensor, grad_output: Tensor, grad_weight: Tensor, columns: Tensor, _ones: Tensor, **options: Any
) -> None:
    if columns.numel():
        grad_weight.copy_(columns)
    else:  # Only the weight requires a gradient. mmcv does not pass it, but the gradient is independent of it.
        forward = partial(_compute_deform_conv, options, x.detach(), offset.detach())
        fill_gradients([grad_weight], forward, [torch.zeros_like(grad_weight)], grad_output)


def modulated_deform_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    _columns: Tensor,
    **options: Any,
) -> None:
    output.copy_(_compute_modulated_deform_conv(options, x, offset, mask, weight, bias))


def modulated_deform_conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    _ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    _columns: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    **options: Any,
) -> None:
    forward = partial(_compute_modulated_deform_conv, options, bias=bias.detach())
    fill_gradients([grad_x, grad_offset, grad_mask, grad_weight], forward, [x, offset, mask, weight], grad_output)
    if options["with_bias"]:
        grad_bias.copy_(grad_output.sum((0, 2, 3)))


def masked_im2col_forward(x: Tensor, ys: Tensor, xs: Tensor, columns: Tensor, **options: int) -> None:
    """The window at each of n positions of one image: (1, c, h, w) → (c · kernel_h · kernel_w, n)."""
    padded = F.pad(x[0], [options["pad_w"]] * 2 + [options["pad_h"]] * 2)
    windows = padded.unfold(1, options["kernel_h"], 1).unfold(2, options["kernel_w"], 1)
    columns.copy_(windows[:, ys, xs].movedim(1, -1).flatten(0, 2))


def masked_col2im_forward(columns: Tensor, ys: Tensor, xs: Tensor, output: Tensor, **_shape: int) -> None:
    output[0, :, ys, xs] = columns.to(output.dtype)


def _compute_deform_conv(options: dict[str, Any], *inputs: Tensor) -> Tensor:
    x, offset, weight = map(upcast_to_fp32, inputs)
    stride, padding, dilation = ((options[f"{name}H"], options[f"{name}W"]) for name in ("d", "pad", "dilation"))
    return torchvision.ops.deform_conv2d(x, offset, weight, None, stride, padding, dilation)


def _compute_modulated_deform_conv(
    options: dict[str, Any], x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    x, offset, mask, weight, bias = map(upcast_to_fp32, (x, offset, mask, weight, bias))
    stride, padding, dilation = ((options[f"{name}_h"], options[f"{name}_w"]) for name in ("stride", "pad", "dilation"))
    return torchvision.ops.deform_conv2d(
        x, offset, weight, bias if options["with_bias"] else None, stride, padding, dilation, mask
    )
