"""Gradient checkpointing, of an MLP's activation and of whole blocks. BatchNorm still counts each batch once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .plain import is_plain_mlp

_MIN_HIDDEN_BYTES = 2**22


def should_recompute_activation(mlp: Any, z: Tensor) -> bool:
    """Whether `run_mlp_with_recomputation` is applicable to `mlp(z)` and saves enough memory.

    A compiler decides by itself what to recompute. Hooks, dropout and adapters must run exactly once.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(z) is not Tensor:
        return False
    if not (mlp.training and torch.is_grad_enabled() and is_plain_mlp(mlp) and mlp.fc2.weight.requires_grad):
        return False
    is_large = z.nbytes * mlp.fc1.out_features >= _MIN_HIDDEN_BYTES * z.shape[-1]
    return is_large and not _may_be_in_function_transform()


def _may_be_in_function_transform() -> bool:
    """True inside a `torch.func` transform. PyTorch has only a private test for that, so also True if it is missing."""
    are_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", None)
    return are_transforms_active is None or are_transforms_active()


def run_mlp_with_recomputation(mlp: Any, z: Tensor) -> Tensor:
    """`mlp(z)`, without saving the activation's output. Those outputs are a fifth of the memory saved for backward."""
    hidden = mlp.fc1(z)
    return _GeluLinear.apply(hidden, mlp.fc2.weight.to(hidden.dtype), mlp.fc2.bias.to(hidden.dtype))


class _GeluLinear(torch.autograd.Function):
    """`F.linear(F.gelu(hidden), weight, bias)`, which computes the GELU again in the backward pass.

    `torch.utils.checkpoint` does the same, but adds a quarter to the host's time per step, which a GPU waits for.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.save_for_forward(hidden, weight)
        return F.linear(F.gelu(hidden), weight, bias)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden, weight = ctx.saved_tensors
        rows = output_grad.flatten(0, -2)
        weight_grad = rows.T @ F.gelu(hidden).flatten(0, -2)
        return torch.ops.aten.gelu_backward((rows @ weight).view_as(hidden), hidden), weight_grad, rows.sum(0)

    @staticmethod
    def jvp(ctx: Any, hidden_tangent: Tensor, weight_tangent: Tensor, bias_tangent: Tensor) -> Tensor:
        hidden, weight = ctx.saved_tensors
        activation_tangent = torch.ops.aten.gelu_backward(hidden_tangent, hidden)
        return F.linear(activation_tangent, weight) + F.linear(F.gelu(hidden), weight_tangent, bias_tangent)


def run_with_checkpointing(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, which runs again in the backward pass instead of saving its activations."""
    if torch.compiler.is_compiling():  # a compiled graph updates each buffer once, and accepts no such context
        return checkpoint(module, x, use_reentrant=False)
    return checkpoint(module, x, use_reentrant=False, context_fn=lambda: (nullcontext(), _preserve_buffers(module)))


@contextmanager
def _preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Replace the buffers of `module` with temporary copies, so that updates inside the context are discarded."""
    buffers = [(owner, *named) for owner in module.modules() for named in owner.named_buffers(recurse=False)]
    for owner, name, buffer in buffers:
        setattr(owner, name, buffer.clone())
    try:
        yield
    finally:
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
