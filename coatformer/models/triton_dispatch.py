"""Runs a folded module on its Triton kernels where they apply, and on PyTorch's operations everywhere else.

The environment variable COATFORMER_TRITON is 1 to enable the kernels, or 0 to disable them. It is read once.
"""

import copy
import functools
import logging
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .triton_launch import Launcher, select_launcher

logger = logging.getLogger(__name__)

_DEFAULT_CAPABILITIES = ((9, 0),)
"""The compute capabilities on which the kernels run by default: those where they have been timed as faster."""
_TOLERANCE = 0.02  # for the relative error, of which bfloat16 rounding causes about 0.005
_is_verified: dict[tuple[Any, ...], bool] = {}


def run_module(module: Any, x: Tensor) -> Tensor:
    """`module.compute_output(x)`, for a `FoldedModule`."""
    device_index = x.get_device()
    if x.is_cuda and device_index != torch.cuda.current_device():  # Triton launches on the current device
        with torch.cuda.device(device_index):
            return run_module(module, x)
    is_autocast = torch.is_autocast_enabled("cuda")
    dtype = torch.get_autocast_dtype("cuda") if is_autocast else x.dtype
    if is_enabled(device_index) and _are_supported(module._parameters, x, dtype, is_autocast):
        launcher = select_launcher(module, x)
        key = (launcher, dtype, is_autocast, device_index)
        if launcher is not None and key not in _is_verified and not _is_capturing(x):
            _is_verified[key] = _verify_launcher(launcher, module, dtype, x.device)
        if launcher is not None and _is_verified.get(key):
            return launcher.run(module, x, dtype)
    return module.compute_output(x)


@functools.cache
def is_enabled(device_index: int) -> bool:
    if setting := os.environ.get("COATFORMER_TRITON"):
        return setting != "0"
    return torch.version.hip is None and torch.cuda.get_device_capability(device_index) in _DEFAULT_CAPABILITIES


def _are_supported(parameters: dict[str, Any], x: Tensor, dtype: torch.dtype, is_autocast: bool) -> bool:
    """Whether these are ordinary tensors, to be multiplied in half precision, that nothing differentiates or traces."""
    if dtype not in (torch.bfloat16, torch.float16) or type(x) is not Tensor or x.ndim != 4 or x.numel() == 0:
        return False
    if is_in_torch_dispatch_mode() or debug_unwrap(x) is not x or unpack_dual(x).tangent is not None:
        return False
    dtypes = (dtype, torch.float32) if is_autocast else (dtype,)
    device_index, has_gradients = x.get_device(), torch.is_grad_enabled()
    for parameter in parameters.values():
        if (
            type(parameter) is not nn.Parameter
            or parameter.dtype not in dtypes
            or parameter.get_device() != device_index
            or (has_gradients and parameter.requires_grad)
        ):
            return False
    return x.dtype in dtypes and not (has_gradients and x.requires_grad)


def _is_capturing(x: Tensor) -> bool:
    """A verification synchronizes, which the capture of a CUDA graph forbids."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _verify_launcher(launcher: Launcher, module: Any, dtype: torch.dtype, device: torch.device) -> bool:
    try:
        error = _measure_error(launcher, module, dtype, device)
        problem = "" if error < _TOLERANCE else f"its relative error is {error:.2g}"
    except torch.OutOfMemoryError:
        raise
    except Exception as exception:  # such as a missing C compiler, or too little shared memory
        problem = repr(exception)
    if problem:
        name = type(module).__name__
        logger.warning("Not using the Triton kernel of %s at width %d: %s", name, launcher.width, problem)
    return not problem


@torch.no_grad()
def _measure_error(launcher: Launcher, module: Any, dtype: torch.dtype, device: torch.device) -> float:
    """The kernel's error relative to PyTorch's output, with random weights and inputs.

    The caller's own would hide faults: warm-up inputs are often zeros, and residual branches are often small.
    """
    generator = torch.Generator(device).manual_seed(0)

    probe = copy.copy(module)
    probe._modules, probe._parameters = dict.fromkeys(module._modules), {}  # a mixer is verified separately
    for name, parameter in module._parameters.items():
        std = 0.5 if name in ("gain", "logit_scale") or parameter.shape[-1] == 3 else launcher.width**-0.5
        probe._parameters[name] = torch.empty_like(parameter).normal_(0, std, generator=generator)
    x = torch.randn(2, launcher.width, 13, 11, generator=generator, device=device, dtype=dtype)
    expected = probe.compute_output(x).float()
    launcher.run(probe, x, dtype)  # compiles. Later calls launch the cached binaries, so the next one is compared.
    return float((launcher.run(probe, x, dtype) - expected).norm() / expected.norm())
