"""mmengine's device, and the data types that a device supports."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import mmengine.device.utils
import torch

from ..errors import UsageError
from ..models.kernels import has_cpu_bfloat16
from ..runtime.devices import choose_device


@contextmanager
def use_device(name: str | torch.device | None) -> Iterator[torch.device]:
    """Make `mmengine.device.get_device` return the type of this device, instead of mmengine's own choice."""
    device, previous_type = choose_device(name), mmengine.device.utils.DEVICE
    mmengine.device.utils.DEVICE = device.type
    try:
        with torch.cuda.device(device) if device.type == "cuda" and device.index is not None else nullcontext():
            yield device
    finally:
        mmengine.device.utils.DEVICE = previous_type


def describe_device(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else "the CPU" if device == "cpu" else device


def get_amp_dtype(device: str) -> str:
    """The type that --amp computes in."""
    if has_bfloat16(device):
        return "bfloat16"
    if device == "cuda":
        return "float16"
    raise UsageError("--amp needs a CUDA GPU, or a CPU with bfloat16 instructions, which this one lacks")


def has_bfloat16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and has_cpu_bfloat16()
