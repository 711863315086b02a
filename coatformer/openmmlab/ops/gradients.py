"""Backward passes from autograd, and the precision in which the ops compute."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def upcast_to_fp32(x: Tensor) -> Tensor:
    """Keep float64. Half precision cannot hold a large map's coordinates, and torchvision lacks bfloat16."""
    return x if x.dtype == torch.float64 else x.float()


@torch.enable_grad()
def fill_gradients(
    gradients: Sequence[Tensor], forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> None:
    """Write the gradient of each input of `forward(*inputs)` into `gradients`.

    mmcv's wrappers save the inputs but no autograd graph, so the forward pass runs a second time.
    """
    leaves = [x.detach().requires_grad_() for x in inputs]
    for gradient, value in zip(gradients, torch.autograd.grad(forward(*leaves), leaves, grad_output), strict=True):
        gradient.copy_(value)
