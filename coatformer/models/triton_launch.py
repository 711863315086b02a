"""Which Triton kernels compute each folded module, with which tile sizes, and their launches."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import triton_kernels as kernels
from .folded import FoldedAttention, FoldedConv, FoldedFeedForward

_MAX_FUSED_WIDTH = 256  # beyond it, a tile's accumulator does not fit in the registers
_MAX_WIDTH = 1024
_MAX_ELEMENT_COUNT = 2**31 - 2**24  # offsets are int32, and the last tile may extend beyond its tensor
_LARGE_ELEMENT_COUNT = 2**22  # a smaller input fills the GPU only with smaller tiles
_POOLING_PROGRAM_COUNT = 512
_FEED_FORWARD_PARAMETERS = {"w1", "b1", "w2", "b2"}
_ATTENTION_PARAMETERS = {
    *("gain", "shift", "a", "w1", "w2", "query", "wk", "bk"),
    *("bound_scale", "logit_scale", "wv", "bv", "wd", "we", "bias"),
}
_compiled_kernels: dict[tuple[Any, ...], Any] = {}


class Tiling(NamedTuple):
    """The last compile-time arguments of a kernel, and Triton's launch options."""

    sizes: tuple[int, ...]
    num_warps: int
    num_stages: int


# The tilings for small and for large inputs, by the padded width. They fit the registers and shared memory of sm_90.
_MLP_TILINGS = {
    32: (Tiling((128, 32, 0), 4, 2),) * 2,
    64: (Tiling((64, 64, 0), 4, 2),) * 2,
    128: (Tiling((64, 64, 0), 4, 2),) * 2,
    256: (Tiling((64, 64, 0), 4, 2), Tiling((128, 64, 1), 8, 2)),
}
_ATTENTION_TILINGS = _MLP_TILINGS
_LINEAR_TILINGS = (Tiling((64, 128, 64), 4, 4), Tiling((128, 128, 64), 8, 3))
_DEPTHWISE_TILINGS = (Tiling((16, 4, 64), 4, 1), Tiling((16, 7, 64), 4, 1))


class Launcher(NamedTuple):
    """A function that launches kernels, and all that their compiled code depends on other than dtypes."""

    function: Callable[..., Tensor]
    width: int
    out_width: int
    """Of the convolution, or of an MLP's first layer."""
    is_large: bool
    has_gelu: bool = False
    max_split_count: int = 0

    def run(self, module: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.function(self, module, _prepare_channels_last(x, dtype))


def select_launcher(module: Any, x: Tensor) -> Launcher | None:
    """None if no kernel computes `module` on a tensor of this shape."""
    parameters, width, element_count = module._parameters, x.shape[1], x.numel()
    is_large, launcher = element_count >= _LARGE_ELEMENT_COUNT, None
    if type(module) is FoldedFeedForward and parameters.keys() == _FEED_FORWARD_PARAMETERS:
        if parameters["w1"].shape[0] == width:
            launcher = Launcher(_run_feed_forward, width, parameters["w1"].shape[1], is_large)
    elif type(module) is FoldedAttention and parameters.keys() == _ATTENTION_PARAMETERS:
        if parameters["a"].shape[0] == width and parameters["w1"].shape == (16, 3):
            max_split_count = 16 if x.shape[0] >= 32 else min(64, max(16, 8192 // _pad_width(width)))
            launcher = Launcher(_run_attention, width, width, is_large, max_split_count=max_split_count)
    elif type(module) is FoldedConv and (function := _select_convolution(module, width)):
        launcher = Launcher(function, width, parameters["weight"].shape[0], is_large, module.gelu)
    if launcher is None or width > _MAX_WIDTH:
        return None
    return launcher if element_count // width * max(width, launcher.out_width) <= _MAX_ELEMENT_COUNT else None


def _select_convolution(module: Any, width: int) -> Callable[..., Tensor] | None:
    parameters = module._parameters
    if parameters.keys() == {"weight"} and module.geometry == [[1, 1], [1, 1], [1, 1]]:
        is_depthwise = parameters["weight"].shape == (width, 1, 3, 3) and module.groups == width
        return _run_depthwise if is_depthwise and module.bias is None and not module.gelu else None
    if parameters.keys() == {"weight", "bias"} and module.geometry == [[1, 1], [2, 2], [1, 1]]:
        is_dense = parameters["weight"].shape[1:] == (width, 3, 3) and module.groups == 1
        return _run_convolution if is_dense and (width <= 3 or width % 16 == 0) else None  # or its loads are scalar
    return None


def _run_depthwise(launcher: Launcher, module: FoldedConv, x: Tensor) -> Tensor:
    (b, c, h, w), y, tiling = x.shape, torch.empty_like(x), _DEPTHWISE_TILINGS[launcher.is_large]
    block_strips, strip_height, step = tiling.sizes
    strip_count = b * math.ceil(h / strip_height) * w
    program_count = math.ceil(strip_count / block_strips) * math.ceil(c / step)
    tensors = (x, y, _prepare_operand(module._parameters["weight"], x.dtype))
    _launch_kernel(kernels.depthwise_kernel, (program_count, 1), tensors, (strip_count, h, w), (c,), tiling)
    return y


def _run_convolution(launcher: Launcher, module: FoldedConv, x: Tensor) -> Tensor:
    (b, c, h, w), out_width = x.shape, launcher.out_width
    y = x.new_empty(b, math.ceil(h / 2), math.ceil(w / 2), out_width)
    block_columns = min(128, _pad_width(out_width))
    tiling = Tiling((128, block_columns, 32 if c <= 3 else math.gcd(c, 64)), 4, 1 if c <= 3 else 3)
    row_count = y.numel() // out_width
    program_count = math.ceil(row_count / tiling.sizes[0]) * math.ceil(out_width / block_columns)
    tensors = (x, y, _prepare_channels_last(module.weight, x.dtype), _prepare_operand(module.bias))
    constants = (c, out_width, launcher.has_gelu)
    _launch_kernel(kernels.convolution_kernel, (program_count, 1), tensors, (row_count, h, w), constants, tiling)
    return y.permute(0, 3, 1, 2)


def _run_feed_forward(launcher: Launcher, module: FoldedFeedForward, x: Tensor) -> Tensor:
    mixer = module._modules.get("mixer")
    z = x if mixer is None else _prepare_channels_last(mixer(x), x.dtype)
    if z.shape != x.shape:
        raise ValueError(f"the mixer changed the shape {tuple(x.shape)} to {tuple(z.shape)}")
    c, hidden_width, parameters, y = launcher.width, launcher.out_width, module._parameters, torch.empty_like(x)
    w1, b1 = _prepare_operand(parameters["w1"], x.dtype), _prepare_operand(parameters["b1"])
    w2, b2 = _prepare_operand(parameters["w2"], x.dtype), _prepare_operand(parameters["b2"])
    row_count, padded = x.numel() // c, _pad_width(c)
    if c <= _MAX_FUSED_WIDTH:
        tiling = _MLP_TILINGS[padded][launcher.is_large]
        grid, tensors = (math.ceil(row_count / tiling.sizes[0]), 1), (x, y, z, w1, b1, w2, b2)
        _launch_kernel(kernels.mlp_kernel, grid, tensors, (row_count,), (c, padded, hidden_width), tiling)
        return y
    hidden, tiling = x.new_empty(row_count, hidden_width), _LINEAR_TILINGS[launcher.is_large]
    for source, target, weight, bias, gelu in ((z, hidden, w1, b1, True), (hidden, y, w2, b2, False)):
        grid = (math.ceil(row_count / tiling.sizes[0]) * math.ceil(len(bias) / tiling.sizes[1]), 1)
        operands = (source, target, weight, bias, x)
        _launch_kernel(kernels.linear_kernel, grid, operands, (row_count,), (*weight.shape, gelu), tiling)
    return y


def _run_attention(launcher: Launcher, module: Any, x: Tensor) -> Tensor:
    (b, c, h, w), padded = x.shape, _pad_width(launcher.width)
    operands = {
        name: _prepare_operand(value, x.dtype if value.ndim == 2 else None)
        for name, value in module._parameters.items()
    }
    vectors = _compute_attention_vectors(launcher, operands, x)
    if c > _MAX_FUSED_WIDTH:
        tokens, z = module.normalize_tokens(x)
        return module.apply_vectors(tokens, z, *vectors.chunk(2, 1)).view(b, h, w, c).permute(0, 3, 1, 2)
    y, tiling = torch.empty_like(x), _ATTENTION_TILINGS[padded][launcher.is_large]
    tensors = (x, y, vectors, *[operands[name] for name in ("gain", "shift", "wv", "bv", "we", "wd", "bias")])
    grid = (math.ceil(b * h * w / tiling.sizes[0]), 1)
    _launch_kernel(kernels.attention_kernel, grid, tensors, (b * h * w, h * w), (c, padded), tiling)
    return y


def _compute_attention_vectors(launcher: Launcher, operands: dict[str, Tensor], x: Tensor) -> Tensor:
    """(b, 2, c): the gate and the context. Each image is pooled in several splits, so that a few fill the GPU."""
    (b, c, h, w), padded = x.shape, _pad_width(launcher.width)
    block_rows = 2048 // padded
    target_split_count = min(launcher.max_split_count, math.ceil(_POOLING_PROGRAM_COUNT / b))
    split_size = math.ceil(h * w / (block_rows * target_split_count)) * block_rows
    split_count = math.ceil(h * w / split_size)
    partials, vectors = x.new_empty(b, split_count, 5, padded, dtype=torch.float32), x.new_empty(b, 2, c)

    tensors = (x, partials, *[operands[name] for name in ("gain", "shift", "query", "bound_scale", "logit_scale")])
    tiling = Tiling((block_rows,), 4, 3)
    _launch_kernel(kernels.pooling_kernel, (b, split_count), tensors, (h * w, split_size), (c, padded), tiling)
    tensors = (partials, vectors, *[operands[name] for name in ("a", "w1", "w2", "wk", "bk", "bound_scale")])
    tiling = Tiling((launcher.max_split_count, min(32, 16384 // padded)), 8, 2)
    _launch_kernel(kernels.vectors_kernel, (b, 2), tensors, (h * w, split_count), (c, padded), tiling)
    return vectors


@functools.cache
def _pad_width(width: int) -> int:
    return max(32, 1 << (width - 1).bit_length())


def _prepare_operand(tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor`, or a temporary copy if its dtype, layout or alignment is not what the compiled kernels assume."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and (dtype is None or tensor.dtype is dtype):
        return tensor
    return tensor.to(dtype or tensor.dtype, memory_format=torch.contiguous_format, copy=True)


def _prepare_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`_prepare_operand` for a feature map or a dense convolution's weight."""
    if (
        tensor.is_contiguous(memory_format=torch.channels_last)
        and tensor.data_ptr() % 16 == 0
        and tensor.dtype is dtype
    ):
        return tensor
    return tensor.to(dtype, memory_format=torch.channels_last, copy=True)


def _launch_kernel(
    kernel: Any,
    grid: tuple[int, int],
    tensors: Sequence[Tensor],
    integers: tuple[int, ...],
    constants: tuple[int, ...],
    tiling: Tiling,
) -> None:
    """Launch the cached binary, because Triton's own lookup takes longer than a kernel runs on a small batch.

    The key is complete, since all tensors are aligned and no kernel is specialized on its `integers`.
    """
    key = (id(kernel), tensors[0].get_device(), constants, tiling, *[tensor.dtype for tensor in tensors])
    arguments = (*tensors, *integers, *constants, *tiling.sizes)
    if (compiled := _compiled_kernels.get(key)) is not None:
        compiled[(*grid, 1)](*arguments)
    else:
        _compiled_kernels[key] = kernel[grid](*arguments, num_warps=tiling.num_warps, num_stages=tiling.num_stages)
