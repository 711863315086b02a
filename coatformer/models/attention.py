"""Composite attention (section 3.2 of the paper).

Shapes: b images, n positions, c channels. Equations multiply on the right, as the paper does, so each `W` is the
transpose of its `nn.Linear`'s weight.

Each branch reduces to one vector per image that scales the channels, so most matmuls can be merged. These shortcuts are
exact, gradients included, but they read weights instead of calling layers. They apply only to layers that are plain
(see `is_plain`), and never in TorchScript, which cannot check that. Otherwise every layer is called.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from timm.models import register_notrace_module
from torch import Tensor, nn
from torch.nn import functional as F

from .plain import is_plain, is_plain_linear

OPTIONAL_KEY_SUFFIXES = ("num_batches_tracked", "esa.bound")
"""The suffixes of the keys that a state dict may lack."""

_MIN_BOUND = 1e-30  # replaces k = 0 as a divisor; 1 + k · x² still rounds to 1


@torch.fx.wrap
def _upcast_to_fp32(x: Tensor) -> Tensor:
    """Sums over tens of thousands of positions overflow or lose precision in 16 bits."""
    return x if x.dtype == torch.float64 else x.float()


def _upcast_fp16(x: Tensor) -> Tensor:
    """Squares overflow float16. bfloat16 has the range of float32, and its reductions accumulate in float32."""
    return x.float() if x.dtype == torch.float16 else x


def _average_positions(x: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips this block only if the test stands alone)
        if torch.onnx.is_in_onnx_export():  # ONNX Runtime multiplies several times faster than it averages
            return x.new_ones(1, x.shape[1]) @ x / x.shape[1]
    return x.mean(1, keepdim=True)


@torch.fx.wrap
def pool_statistics(z: Tensor, eps: float = 1e-5) -> Tensor:
    """The mean, maximum and standard deviation over positions: (b, n, c) → Tᵀ, (b, 3, c)."""
    # `var_mean` and `max` are not vectorized on a CPU. A trace must be the same with and without gradients.
    if z.is_cpu and (torch.jit.is_tracing() or not z.requires_grad):
        x = _upcast_fp16(z)
        mean, maximum = _average_positions(x), x.amax(1, keepdim=True)
        deviation = x - mean
        variance = _average_positions(deviation * deviation)
    else:
        variance, mean = torch.var_mean(_upcast_fp16(z), 1, correction=0, keepdim=True)
        # The gradient of `amax` compares values, and is NaN if a compiler recomputes them in another precision.
        maximum = z.max(1, keepdim=True).values
    # `eps` keeps the gradient finite for a single position and for a constant feature map.
    return torch.cat([mean, maximum, (variance + eps).sqrt()], 1).to(z.dtype)


@torch.fx.wrap
def apply_bound(x: Tensor, k: Tensor) -> Tensor:
    """bounded(x) = x / √(1 + mean(k · x²)), with the mean over the last axis. For k = 1 the result's RMS is below 1."""
    upcast = _upcast_to_fp32(x)
    return x * (1 + (upcast * upcast * k).mean(-1, keepdim=True)).rsqrt().to(x.dtype)


def _bound_by_rms_norm(x: Tensor, limit: Tensor) -> Tensor:
    """`apply_bound(x, k)` for `limit` = 1 / √k, in two GPU kernels instead of six."""
    if torch.onnx.is_in_onnx_export():  # the TorchScript-based exporter has no `rms_norm`
        return apply_bound(x, limit**-2)
    limit = limit.to(x.dtype)
    return F.rms_norm(x / limit, limit.shape, limit, eps=1.0)


def _multiply_narrow(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where `left` has only a few rows."""
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)  # fuses with adjacent operations, unlike a matmul
    return left @ right


def _disable_autocast(device: torch.device) -> AbstractContextManager:
    is_enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()


class DynamicChannelAttention(nn.Module):
    """DCA: a two-layer graph convolution, with one node per channel, gives each channel a gate.

    T    = [mean, max, std] of z over positions      (c, 3)
    F    = A · GELU(A · T · W1) · W2                 (c, d)
    gate = sigmoid(mean of F over d)                 (c,)
    DCA(z) = z * gate
    """

    def __init__(self, dim: int, node_dim: int = 16, **factory_kwargs: Any) -> None:
        super().__init__()
        self.adjacency = nn.Parameter(torch.empty(dim, dim, **factory_kwargs))
        self.w1 = nn.Linear(3, node_dim, bias=False, **factory_kwargs)
        self.w2 = nn.Linear(node_dim, node_dim, bias=False, **factory_kwargs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.adjacency, std=len(self.adjacency) ** -0.5)

    def has_plain_layers(self) -> bool:
        return is_plain_linear(self.w1, bias=False) and is_plain_linear(self.w2, bias=False)

    def forward(self, z: Tensor) -> Tensor:
        """(b, n, c) → the gate, (b, c)."""
        nodes = F.gelu(self.w1(F.linear(pool_statistics(z), self.adjacency).transpose(1, 2)))
        # The mean over d commutes with A, which then multiplies one column instead of d.
        return F.linear(self.w2(nodes).mean(-1), self.adjacency).sigmoid()

    def compute_gate(self, z: Tensor) -> Tensor:
        """`forward` for plain layers, in the dtype of the weights. The mean over d also commutes with W2."""
        statistics = pool_statistics(z).transpose(0, 1).to(self.adjacency.dtype, memory_format=torch.contiguous_format)
        statistics = F.linear(statistics, self.adjacency).flatten(1)  # (3, b · c)
        nodes = F.gelu(_multiply_narrow(self.w1.weight, statistics))
        logits = _multiply_narrow(self.w2.weight.mean(0, keepdim=True), nodes)
        return F.linear(logits.view(z.shape[0], z.shape[2]), self.adjacency).sigmoid()


class EfficientSpatialAttention(nn.Module):
    """ESA: a learned global token `g` scores every position, and the scores pool the keys into one context.

    u       = bounded(z), at each position                             (n, c)
    s       = softmax over positions of 2 bounded((u · Wq) · g / 2)    (n,)
    context = bounded(Σ s_i (u · Wk)_i)                                (c,)
    ESA(z)  = (context * (z · Wv)) · Wo

    Without the bounds, a few outlier positions dominate the softmax, and the output is quadratic in z. The buffer
    `bound` is their k: 1 for every channel of a new network, and 0 for weights of format 1, which had no bounds.
    """

    bound: Tensor

    def __init__(self, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.global_token = nn.Parameter(torch.empty(dim, **factory_kwargs))
        self.query = nn.Linear(dim, dim, bias=False, **factory_kwargs)  # the softmax would cancel a bias
        self.key = nn.Linear(dim, dim, **factory_kwargs)
        self.value = nn.Linear(dim, dim, **factory_kwargs)
        self.out = nn.Linear(dim, dim, **factory_kwargs)
        self.register_buffer("bound", torch.empty(dim, **factory_kwargs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.global_token, std=len(self.global_token) ** -0.5)
        nn.init.ones_(self.bound)

    def init_non_persistent_buffers(self) -> None:
        """Migrate format 1 in transformers, which bypasses `load_state_dict` and marks the tensors that it loaded."""
        if hasattr(self.global_token, "_is_hf_initialized") and not hasattr(self.bound, "_is_hf_initialized"):
            self.bound.zero_()

    def has_plain_layers(self) -> bool:
        layers = (self.key, self.value, self.out)
        return is_plain_linear(self.query, bias=False) and all(is_plain_linear(layer) for layer in layers)

    def forward(self, z: Tensor) -> Tensor:
        """(b, n, c) → ESA(z), (b, n, c)."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips this block only if the test stands alone)
            if self.has_plain_layers():
                return self.out(self.compute_context(z).to(z.dtype).unsqueeze(1) * self.value(z))
        keys = self.key(apply_bound(z, self.bound))
        context = apply_bound((self.compute_scores(z).unsqueeze(2) * keys).sum(1, keepdim=True), self.bound)
        return self.out(context.to(z.dtype) * self.value(z))

    def compute_scores(self, z: Tensor) -> Tensor:
        """(b, n, c) → s, (b, n)."""
        return self._normalize_logits(self.query(apply_bound(z, self.bound)) @ self.global_token)

    def compute_context(self, z: Tensor) -> Tensor:
        """(b, n, c) → the context, (b, c), for plain layers and in at least fp32.

        No query is formed, because (u · Wq) · g = u · (Wq · g). The scores sum to 1, so pooling can precede Wk.
        """
        with _disable_autocast(z.device):
            limit = (_upcast_to_fp32(self.bound) + _MIN_BOUND).rsqrt()
            u = _bound_by_rms_norm(_upcast_fp16(z), limit)
            logits = u @ (self.global_token[None] @ self.query.weight).squeeze(0).to(u.dtype)
            pooled = _multiply_narrow(self._normalize_logits(logits).to(u.dtype).unsqueeze(1), u).squeeze(1)
            return _bound_by_rms_norm(self.key(pooled.to(self.key.weight.dtype)).to(limit.dtype), limit)

    def _normalize_logits(self, logits: Tensor) -> Tensor:
        """(b, n) → s, (b, n), in at least fp32."""
        logits = _upcast_to_fp32(logits)
        return (logits * (1 + self.bound.mean() / 4 * logits * logits).rsqrt()).softmax(1)


@register_notrace_module  # in timm's FX graphs it is one node, and keeps its shortcuts
class CompositeAttention(nn.Module):
    """concat(DCA(z), ESA(z)) · Wm with z = BN(x), (b, c, h, w) → (b, c, h, w).

    With Wm split into the halves Wd and We that multiply DCA and ESA, that is

        (z * gate) · Wd + (context * (z · Wv)) · (Wo · We)       3 n c² multiplications, or
        z · (diag(gate) · Wd + Wv · diag(context) · Wo · We)     n c² + c³, which is fewer when 2 n > c.
    """

    def __init__(self, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(dim, **factory_kwargs)
        self.dca = DynamicChannelAttention(dim, **factory_kwargs)
        self.esa = EfficientSpatialAttention(dim, **factory_kwargs)
        self.merge = nn.Linear(2 * dim, dim, **factory_kwargs)

    def has_plain_layers(self) -> bool:
        """Whether every module after `norm` is plain."""
        return (
            is_plain(self.dca, DynamicChannelAttention)
            and self.dca.has_plain_layers()
            and is_plain(self.esa, EfficientSpatialAttention)
            and self.esa.has_plain_layers()
            and is_plain_linear(self.merge)
        )

    def forward(self, x: Tensor) -> Tensor:
        b, c, h, w = x.shape
        z = self.norm(x).permute(0, 2, 3, 1).reshape(b, h * w, c)
        return self._mix_tokens(z).reshape(b, h, w, c).permute(0, 3, 1, 2)

    def _mix_tokens(self, z: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips this block only if the test stands alone)
            if self.has_plain_layers():
                return self._apply_merged_weights(z)
        return self.merge(torch.cat([z * self.dca(z).unsqueeze(1), self.esa(z)], 2))

    def _apply_merged_weights(self, z: Tensor) -> Tensor:
        b, n, c = z.shape
        value, out = self.esa.value, self.esa.out
        uses_one_matrix = should_use_one_matrix(n, c)
        with _disable_autocast(z.device):  # casting a weight costs more than multiplying it by a few vectors
            context = self.esa.compute_context(z).to(out.weight.dtype)
            scales = torch.cat([self.dca.compute_gate(z), context], 1).to(z.dtype).unsqueeze(1)  # (b, 1, 2 c)
            merge_dca, merge_esa = self.merge.weight.chunk(2, 1)
            weight = torch.cat([merge_dca, merge_esa @ out.weight], 1).to(z.dtype)  # (c, 2 c)
            bias = F.linear(out(context * value.bias) if uses_one_matrix else out.bias, merge_esa, self.merge.bias)

        if not uses_one_matrix:
            return F.linear(torch.cat([z, value(z)], 2) * scales, weight, bias)
        scaled_dca, scaled_esa = (weight * scales).view(b * c, 2 * c).chunk(2, 1)
        matrices = torch.addmm(scaled_dca, scaled_esa, value.weight).view(b, c, c)
        return torch.baddbmm(bias.unsqueeze(1), z, matrices.transpose(1, 2))


def should_use_one_matrix(positions: int, channels: int) -> bool:
    # An exported graph must accept every input size, so it uses the form that scales better.
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips this block only if the test stands alone)
        if torch.compiler.is_exporting():
            return True
    return 2 * positions > channels
