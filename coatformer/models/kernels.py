"""The folded network's matmuls and convolutions, on the fastest library that the machine has.

PyTorch's float32 matmul on x86 is MKL's, which leaves AVX-512 unused on AMD processors. oneDNN, which PyTorch also
includes, is twice as fast there. Called directly, it also keeps weights in its own layout, and applies the GELU or the
shortcut before it writes its output. On CUDA, `triton_dispatch` replaces whole modules.
"""

import functools
import platform
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakTensorKeyDictionary

_MIN_ONEDNN_MACS = 2**20  # smaller matmuls are not worth oneDNN's setup time
_packed_weights = WeakTensorKeyDictionary()  # outside the modules, which can then be copied, pickled and moved


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False, shortcut: Tensor | None = None
) -> Tensor:
    """x · weight + bias, for (n, in) and (in, out), and then its GELU or else its sum with `shortcut`."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips this block only if the test stands alone)
        if _should_use_onednn(x, weight) and x.numel() * weight.shape[1] >= _MIN_ONEDNN_MACS:
            return _apply_onednn_linear(x, weight, bias, gelu, shortcut)
    y = x @ weight if bias is None else torch.addmm(bias, x, weight)
    return F.gelu(y) if gelu else y if shortcut is None else y.add_(shortcut)


def apply_batched_linear(x: Tensor, weights: Tensor, biases: Tensor, shortcut: Tensor) -> Tensor:
    """`apply_linear` with one weight and bias per image: (b, n, in), (b, in, out) and (b, 1, out)."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _should_use_onednn(x, weights) and x.shape[1] * x.shape[2] * weights.shape[2] >= 4 * _MIN_ONEDNN_MACS:
            images = [_apply_onednn_linear(x[i], weights[i], biases[i, 0], False, shortcut[i]) for i in range(len(x))]
            return images[0][None] if len(x) == 1 else torch.stack(images)
    return torch.baddbmm(biases, x, weights).add_(shortcut)


def apply_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[list[int]], groups: int, gelu: bool
) -> Tensor:
    """A convolution, and then its GELU. `geometry` is the padding, the stride and the dilation."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _should_use_onednn(x, weight) and x.ndim == 4:
            return _apply_onednn_convolution(x, weight, bias, geometry, groups, gelu)
    y = F.conv2d(x, weight, bias, geometry[1], geometry[0], geometry[2], groups)
    return F.gelu(y) if gelu else y


def is_tracing_or_compiling() -> bool:
    if not torch.jit.is_scripting():  # TorchScript skips this block only if the test stands alone
        return torch.compiler.is_compiling() or torch.jit.is_tracing()
    return False


def has_cpu_bfloat16() -> bool:
    """Other CPUs emulate it, many times slower than float32. PyTorch has no public query."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


@functools.cache
def import_triton_dispatch() -> Any:
    """The module `triton_dispatch`, or None without Triton. The import is slow, so it waits for a CUDA tensor."""
    try:
        return import_module(".triton_dispatch", __package__)
    except ImportError:
        return None


@functools.cache
def is_onednn_faster() -> bool:
    """Decided by the processor model, not by a timing, so that a machine always computes the same values."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    cpuinfo = Path("/proc/cpuinfo")
    description = cpuinfo.read_text(encoding="utf-8") if cpuinfo.exists() else platform.processor()
    return "AuthenticAMD" in description and has_onednn_operators()


def has_onednn_operators() -> bool:
    """Whether PyTorch's oneDNN operators, which are private, exist and accept our arguments."""
    with torch.no_grad(), torch.device("cpu"):
        x, weight = torch.ones(2, 2), torch.nn.Parameter(torch.ones(2, 2))
        filters = torch.nn.Parameter(torch.ones(2, 2, 1, 1))
        try:
            _apply_onednn_linear(x, weight, None, True, None)
            _apply_onednn_linear(x, weight, None, False, x)
            _apply_onednn_convolution(x.view(1, 2, 2, 1), filters, None, [[0, 0], [1, 1], [1, 1]], 1, True)
        except (AttributeError, RuntimeError):
            return False
    return True


@torch.jit.unused
def _should_use_onednn(x: Tensor, weight: Tensor) -> bool:
    is_plain = not is_tracing_or_compiling() and type(x) is Tensor and x.is_cpu and weight.is_cpu and x.numel() > 0
    if not is_plain or torch.is_grad_enabled() or not is_onednn_faster():
        return False
    dtype = _get_compute_dtype(x)
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_cpu_bfloat16())
    return is_native and dtype == _get_compute_dtype(weight)


def _get_compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which PyTorch would multiply `x`."""
    is_cast = torch.is_autocast_enabled("cpu") and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else x.dtype


@torch.jit.unused
def _apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool, shortcut: Tensor | None) -> Tensor:
    ops, dtype = torch.ops.mkldnn, _get_compute_dtype(x)
    matrix = _pack_weight(weight, dtype, lambda plain: ops._reorder_linear_weight(plain.T.contiguous(), 256))
    matrix, bias = weight.T.to(dtype) if matrix is None else matrix, bias if bias is None else bias.to(dtype)
    if shortcut is None:
        return ops._linear_pointwise.default(x.to(dtype), matrix, bias, "gelu" if gelu else "none", [], "none")
    return ops._linear_pointwise.binary(x.to(dtype), shortcut.to(dtype), matrix, bias, "add")


@torch.jit.unused
def _apply_onednn_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[list[int]], groups: int, gelu: bool
) -> Tensor:
    ops, dtype = torch.ops.mkldnn, _get_compute_dtype(x)
    filters = _pack_weight(
        weight, dtype, lambda plain: ops._reorder_convolution_weight(plain, *geometry, groups, x.shape)
    )
    filters, bias = weight.to(dtype) if filters is None else filters, bias if bias is None else bias.to(dtype)
    x = x.to(dtype).contiguous(memory_format=torch.channels_last)
    return ops._convolution_pointwise.default(
        x, filters, bias, *geometry, groups, "gelu" if gelu else "none", [], "none"
    )


def _pack_weight(weight: Tensor, dtype: torch.dtype, reorder: Callable[[Tensor], Tensor]) -> Tensor | None:
    """`weight` in oneDNN's layout, if it is a parameter with a version counter. Writes to `.data` are not detected."""
    if not isinstance(weight, torch.nn.Parameter) or weight.is_inference():
        return None
    state, entry = (weight.data_ptr(), weight._version, dtype), _packed_weights.get(weight)
    if entry is None or entry[0] != state:
        _register_optimizer_hook()
        entry = _packed_weights[weight] = state, reorder(weight.to(dtype))
    return entry[1]


@functools.cache
def _register_optimizer_hook() -> None:
    """A fused optimizer updates its parameters without incrementing their version counters."""

    def drop_packed_weights(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                _packed_weights.pop(parameter, None)

    register_optimizer_step_post_hook(drop_packed_weights)
