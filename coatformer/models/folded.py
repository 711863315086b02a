"""What `timm.utils.reparameterize_model` makes of a block: the same function in evaluation mode, in fewer operations.

BatchNorms and layer scales move into the adjacent linear layers, and products of weights are computed once. The result
is for inference: it has no statistics to update, and its state dict is not a checkpoint.

Matrices are stored as the equations use them, (in, out), and applied without `nn.Linear`: on one image, the calls of
small modules and their transpositions cost a tenth of the time.
"""

from typing import Any

import torch
from timm.models import register_notrace_module
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import CompositeAttention, pool_statistics, should_use_one_matrix
from .kernels import (
    apply_batched_linear,
    apply_convolution,
    apply_linear,
    import_triton_dispatch,
    is_tracing_or_compiling,
)
from .plain import is_plain_batch_norm


class FoldedModule(nn.Module):
    """A module that `compute_output` defines, and that has a fused kernel for half precision on CUDA."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips this block only if the test stands alone)
            if x.is_cuda and not is_tracing_or_compiling() and import_triton_dispatch():
                return import_triton_dispatch().run_module(self, x)
        return self.compute_output(x)

    def compute_output(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Affine(nn.Module):
    """A BatchNorm in evaluation mode, x * weight + bias, where no adjacent layer can absorb it."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight, self.bias = _create_parameters(*_compute_gain_and_shift(norm))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias[:, None, None], x, self.weight[:, None, None])


@register_notrace_module  # FX cannot trace a branch that depends on the input
class FoldedConv(FoldedModule):
    """A convolution with zero padding, followed by a GELU if `gelu` is set."""

    geometry: list[list[int]]

    def __init__(self, conv: Any, gelu: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(conv.weight.detach().contiguous(memory_format=torch.channels_last))
        self.bias, self.groups, self.gelu = conv.bias, conv.groups, gelu
        self.geometry = [list(conv.padding), list(conv.stride), list(conv.dilation)]

    def compute_output(self, x: Tensor) -> Tensor:
        return apply_convolution(x, self.weight, self.bias, self.geometry, self.groups, self.gelu)


def fold_convolution(conv: nn.Conv2d, gelu: bool = False) -> nn.Module:
    if conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
        return FoldedConv(conv, gelu)
    return nn.Sequential(conv, nn.GELU()) if gelu else conv


@register_notrace_module
class FoldedFeedForward(FoldedModule):
    """x + scale * fc2(GELU(fc1(norm(mixer(x))))), as x + GELU(mixer(x) · W1 + b1) · W2 + b2."""

    def __init__(self, mixer: nn.Conv2d | None, norm: nn.BatchNorm2d, mlp: Any, scale: Tensor) -> None:
        super().__init__()
        (gain, shift), fc1, fc2 = _compute_gain_and_shift(norm), mlp.fc1, mlp.fc2
        self.mixer = mixer and fold_convolution(mixer)
        self.w1, self.b1 = _create_parameters((fc1.weight * gain).T, fc1(shift))
        self.w2, self.b2 = _create_parameters(fc2.weight.T * scale, fc2.bias * scale)
        self.chunk_size = max(1024, 2**20 // fc1.out_features)

    def compute_output(self, x: Tensor) -> Tensor:
        b, c, h, w = x.shape
        tokens = x.permute(0, 2, 3, 1).reshape(-1, c)
        z = tokens if self.mixer is None else self.mixer(x).permute(0, 2, 3, 1).reshape(-1, c)
        if x.is_cpu and not is_tracing_or_compiling() and len(z) > 2 * self.chunk_size:
            # In chunks of rows, the hidden values stay in the cache and cause no page faults.
            chunks = zip(tokens.split(self.chunk_size), z.split(self.chunk_size))  # noqa: B905 (not in TorchScript)
            y = torch.cat([self.add_mlp(token_chunk, z_chunk) for token_chunk, z_chunk in chunks])
        else:
            y = self.add_mlp(tokens, z)
        return y.view(b, h, w, c).permute(0, 3, 1, 2)

    def add_mlp(self, tokens: Tensor, z: Tensor) -> Tensor:
        return apply_linear(apply_linear(z, self.w1, self.b1, gelu=True), self.w2, self.b2, shortcut=tokens)


@register_notrace_module
class FoldedAttention(FoldedModule):
    """x + scale * CompositeAttention(x). The letters are those of that module's docstring.

    `one_matrix` fixes the form, for a graph that must accept every input size. By default the size decides.
    """

    one_matrix: bool | None
    one: Tensor

    def __init__(self, attention: CompositeAttention, scale: Tensor) -> None:
        super().__init__()
        dca, esa, merge = attention.dca, attention.esa, attention.merge
        wd, we = (merge.weight.T * scale).chunk(2)
        self.one_matrix = None
        self.gain, self.shift = _create_parameters(*_compute_gain_and_shift(attention.norm))
        self.a, self.w1, self.w2 = _create_parameters(dca.adjacency.T, dca.w1.weight, dca.w2.weight.mean(0)[None])
        self.query, self.wk, self.bk = _create_parameters(
            esa.global_token[None] @ esa.query.weight, esa.key.weight.T, esa.key.bias
        )
        self.bound_scale, self.logit_scale = _create_parameters(
            (esa.bound / len(esa.bound)).sqrt(), (esa.bound.mean(0, keepdim=True) / 4).sqrt()
        )
        self.wv, self.bv, self.wd = _create_parameters(esa.value.weight.T, esa.value.bias, wd)
        self.we, self.bias = _create_parameters(esa.out.weight.T @ we, esa.out.bias @ we + merge.bias * scale)
        self.register_buffer("one", torch.ones_like(self.logit_scale))

    def compute_output(self, x: Tensor) -> Tensor:
        tokens, z = self.normalize_tokens(x)
        gate = (self.w2 @ F.gelu(self.w1 @ (pool_statistics(z) @ self.a)) @ self.a).sigmoid()
        y = self.apply_vectors(tokens, z, gate, self.compute_context(z))
        return y.view(x.shape[0], x.shape[2], x.shape[3], x.shape[1]).permute(0, 3, 1, 2)

    def normalize_tokens(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(b, c, h, w) → the tokens and z, both (b, n, c)."""
        tokens = x.permute(0, 2, 3, 1).flatten(1, 2)
        return tokens, torch.addcmul(self.shift, tokens, self.gain)

    def compute_context(self, z: Tensor) -> Tensor:
        """(b, n, c) → (b, 1, c). bounded(z) is never formed: its divisors go into the logits and the scores."""
        divisors, logits = self.compute_divisors(z), (self.query @ z.mT).squeeze(1)
        scores = (logits / _compute_hypotenuse(divisors, logits * self.logit_scale)).softmax(1)
        key = F.linear((scores / divisors).unsqueeze(1) @ z, self.wk.T, self.bk)
        return key / self.compute_divisors(key).unsqueeze(2)

    def compute_divisors(self, x: Tensor) -> Tensor:
        """x / bounded(x) = √(1 + mean(k · x²)): (b, n, c) → (b, n)."""
        return _compute_hypotenuse(torch.linalg.vector_norm(x * self.bound_scale, dim=2), self.one)

    def apply_vectors(self, tokens: Tensor, z: Tensor, gate: Tensor, context: Tensor) -> Tensor:
        """The output's tokens. `gate` and `context` are (b, 1, c)."""
        b, n, c = z.shape
        one_matrix = self.one_matrix
        if should_use_one_matrix(n, c) if one_matrix is None else one_matrix:
            matrices = apply_linear((self.wv * context).view(-1, c), self.we, None).view(b, c, c)
            biases = F.linear(context * self.bv, self.we.T, self.bias)
            return apply_batched_linear(z, torch.addcmul(matrices, self.wd, gate.mT), biases, tokens)
        values = apply_linear(z.reshape(-1, c), self.wv, self.bv).view_as(z)
        y = apply_linear((z * gate).reshape(-1, c), self.wd, self.bias, shortcut=tokens.reshape(-1, c))
        return apply_linear((values * context).view(-1, c), self.we, None, shortcut=y).view(b, n, c)


def fold_batch_norms(module: nn.Module) -> nn.Module:
    """For modules that have no folded form: each BatchNorm is folded into its convolution, or becomes an `Affine`."""
    reparameterize_model(module, inplace=True)
    for name, child in list(module.named_modules()):
        if is_plain_batch_norm(child):
            module.set_submodule(name, Affine(child))
    return module


def _compute_hypotenuse(a: Tensor, b: Tensor) -> Tensor:
    """√(a² + b²), without overflow in float16."""
    if not is_tracing_or_compiling():
        return torch.hypot(a, b)
    dtype = torch.promote_types(a.dtype, torch.float32)  # ONNX has no hypot
    return (a.to(dtype).square() + b.to(dtype).square()).sqrt().to(a.dtype)


def _compute_gain_and_shift(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return gain, norm.bias - norm.running_mean * gain


def _create_parameters(*values: Tensor) -> list[nn.Parameter]:
    return [nn.Parameter(value.detach().contiguous()) for value in values]
