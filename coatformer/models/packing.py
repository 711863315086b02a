"""Weights in about one byte each, which is how they fit in the wheel."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SCALES = "_scales"
_MIN_INT8_SIZE = (
    2**14
)  # values. Smaller tensors weigh little, and are mostly in the first layers, where errors cost most.


def pack(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Large matrices and convolutions in int8 with a scale for each row and column, and the rest in fp16 if safe."""
    packed = {}
    for key, value in state.items():
        if not value.is_floating_point():
            packed[key] = value
        elif not value.isfinite().all():
            raise ValueError(f"{key} is not finite")
        elif value.ndim > 1 and value.numel() >= _MIN_INT8_SIZE:
            packed[key], packed[key + _SCALES] = _quantize_matrix(value.float())
        elif ".running_" in key or not _fits_fp16(value.float()):  # BN divides a statistic's error by a small deviation
            packed[key] = value.float()
        else:
            packed[key] = value.half()
    return {key: value.contiguous() for key, value in packed.items()}


def unpack(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `pack`, in fp32. It also takes a state dict that was never packed."""
    state = {key: value.float() if value.dtype == torch.float16 else value for key, value in state.items()}
    for key in [key for key, value in state.items() if value.dtype == torch.int8 and key + _SCALES in state]:
        matrix = state[key].flatten(1)
        if state[key + _SCALES].shape == (sum(matrix.shape),):  # if not, loading will name the stray key
            rows, columns = state.pop(key + _SCALES).float().split(list(matrix.shape))
            state[key] = (matrix * rows[:, None] * columns).view(state[key].shape)
    return state


def _quantize_matrix(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integers, and the rows' scales followed by the columns'.

    A grafted layer has a few columns 30 times the size of the others, which would otherwise set every row's step.
    """
    matrix = weight.flatten(1)
    columns = F.normalize(matrix, dim=1).abs().amax(0).clamp(min=1e-12).bfloat16()
    matrix = matrix / columns
    rows = (matrix.abs().amax(1) / 127).clamp(min=1e-30).bfloat16()
    integers = (matrix / rows[:, None]).round().clamp(-127, 127).to(torch.int8)
    return integers.view(weight.shape), torch.cat([rows, columns])


def _fits_fp16(value: Tensor) -> bool:
    """Whether nothing overflows, and nothing underflows that matters beside the largest value."""
    return torch.allclose(value.half().float(), value, rtol=1e-3, atol=1e-6 * float(value.abs().max()))
