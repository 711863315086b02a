"""oneDNN's float32 matmul for a training run, on the processors where `models.kernels` selects it.

It is twice as fast as MKL's on AMD processors with AVX-512. Two thirds of a step's matmuls are issued by autograd, so
they can be intercepted only in the dispatcher. A `TorchDispatchMode` would send every operator through Python and
disable `torch.compile`; this overrides two kernels, which select oneDNN only in the context of the run.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from ..models import kernels

_MIN_MACS = 2**22  # below this, oneDNN's setup costs more than it saves
_MIN_OUTPUT_SIZE = 2**16  # below this, so does transposing the left operand

_is_enabled = ContextVar("is_enabled", default=False)
_lock = threading.Lock()
_library: torch.library.Library | None = None
_run_count = 0  # concurrent runs share `_library`, because PyTorch allows one override of a kernel


@contextmanager
def use_fast_matmul() -> Iterator[None]:
    """Run the calling thread's large float32 `mm` and `addmm` on oneDNN. Other threads keep PyTorch's results."""
    global _library, _run_count
    with _lock:
        if _library is None and kernels.is_onednn_faster():
            _library = _override_kernels()
        _run_count += 1
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)
        with _lock:
            _run_count -= 1
            if not _run_count:
                _library = None  # its finalizer restores PyTorch's kernels


def _override_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library


def _mm(a: Tensor, b: Tensor) -> Tensor:
    if _should_use_onednn(a, b):
        return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return torch.mm(a, b, out=a.new_empty(0))  # `mm.out` is a separate operator, and is not overridden


def _addmm(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if not (_should_use_onednn(a, b) and c.dtype == a.dtype and beta):
        return torch.addmm(c, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))
    if c.shape == b.shape[1:] and beta == alpha == 1:
        return torch.ops.mkldnn._linear_pointwise(a, b.T, c.contiguous(), "none", [], "")
    return _mm(a, b).mul_(alpha).add_(c, alpha=beta)


def _should_use_onednn(a: Tensor, b: Tensor) -> bool:
    if not _is_enabled.get():
        return False
    if not (a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == 2 and a.shape[1] == len(b)):
        return False
    is_large = a.numel() * b.shape[1] >= _MIN_MACS and (a.is_contiguous() or len(a) * b.shape[1] >= _MIN_OUTPUT_SIZE)
    return is_large and min(*a.shape, b.shape[1]) >= 16 and (b.is_contiguous() or b.T.is_contiguous())
