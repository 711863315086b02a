"""The Muon optimizer (Jordan et al. 2024), which the n recipes use because it learns more in few steps."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

# The first steps of Polar Express (Amsel et al. 2025): each takes a singular value s to a s + b s³ + c s⁵.
_POLYNOMIALS = [(8.2373, -23.1577, 16.6806), (4.0824, -2.8930, 0.5253), (3.9263, -2.8547, 0.5318)]
_MIN_SIDE = 24  # leaves out depthwise filters, most class layers, and DCA's small matrices


class BatchedMuon(torch.optim.AdamW):
    """Muon for weight matrices and AdamW for the rest, with one learning rate for both.

    A matrix moves along its Nesterov momentum with every singular value brought near 1, scaled to the size of a typical
    AdamW step. Matrices of one shape do that together, and in float32 unless `bfloat16` is set. PyTorch's and timm's
    Muon always take bfloat16, which most CPUs can only emulate.
    """

    bfloat16 = False

    def __init__(self, params: Any, lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, fused=True)
        self._step_supports_amp_scaling = False  # so GradScaler unscales the gradients, and skips overflows, itself

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        by_shape = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1 and min(weight.flatten(1).shape) >= _MIN_SIDE:
                    by_shape[weight.shape, group["betas"][0]].append((weight, weight.grad, group))
                    weight.grad = None  # AdamW skips it
        super().step()
        for members in by_shape.values():
            self._update_matrices(*zip(*members, strict=True))
            for weight, gradient, _ in members:
                weight.grad = gradient

    def _update_matrices(
        self, weights: tuple[Tensor, ...], gradients: tuple[Tensor, ...], groups: tuple[Any, ...]
    ) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        momenta, beta = [self.state[weight]["exp_avg"] for weight in weights], groups[0]["betas"][0]
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        nesterov_momenta = torch.stack(torch._foreach_lerp(gradients, momenta, beta)).flatten(2)
        directions = orthogonalize(nesterov_momenta, self.bfloat16).reshape(-1, *weights[0].shape).unbind()
        torch._foreach_mul_(
            directions, [-group["lr"] * 0.2 * max(nesterov_momenta.shape[1:]) ** 0.5 for group in groups]
        )
        torch._foreach_mul_(weights, [1 - group["lr"] * group["weight_decay"] for group in groups])
        torch._foreach_add_(weights, directions)


def orthogonalize(matrices: Tensor, bfloat16: bool = False) -> Tensor:
    """(n, rows, columns), each with its singular values pushed towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, bfloat16).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    if not bfloat16:
        return _compose_steps(x @ x.mT) @ x
    x = x.bfloat16()
    for a, b, c in _POLYNOMIALS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _compose_steps(gram: Tensor) -> Tensor:
    """The steps as one matrix, from the small square X Xᵀ alone. That saves products, and is unstable in bfloat16."""
    steps: list[Tensor] = []
    for a, b, c in _POLYNOMIALS:
        if steps:
            gram = steps[-1] @ gram @ steps[-1]
        steps.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        steps[-1].diagonal(0, 1, 2).add_(a)
    return functools.reduce(torch.matmul, reversed(steps))
