"""An ONNX graph in ONNX Runtime."""

import os
import re
import sys
from pathlib import Path

import onnxruntime

from ..errors import UsageError

_CUDA = "CUDAExecutionProvider"


def open_session(model: bytes | Path, device: str | None = "cpu") -> onnxruntime.InferenceSession:
    """`device` is `cpu`, `cuda` or `cuda:N`. None selects CUDA if ONNX Runtime can use it, and otherwise the CPU."""
    if not (match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device or "cuda"))):
        raise UsageError(f"cannot use the device {device}: an ONNX file runs on cpu, cuda or cuda:N")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = _choose_thread_count(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow whatever runs next
    providers: list[tuple[str, dict[str, str]]] = [("CPUExecutionProvider", {})]
    if match[1] == "cuda" and _CUDA in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # CUDA's libraries, from their pip packages
        providers.insert(0, (_CUDA, {"use_tf32": "0", "device_id": match[2] or _get_current_gpu()}))  # as in PyTorch
    session = onnxruntime.InferenceSession(model, options, providers=providers)
    if device and match[1] == "cuda" and _CUDA not in session.get_providers():  # it falls back to the CPU
        raise UsageError("ONNX Runtime on CUDA needs a working onnxruntime-gpu. Install it, or pass --device cpu.")
    session.disable_fallback()
    return session


def _choose_thread_count() -> int:
    """As many as PyTorch has, or would have. 0 is one for each physical core, whatever the process's affinity."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    if (thread_count := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(thread_count)
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if cpu_count == os.cpu_count() else cpu_count


def _get_current_gpu() -> str:
    torch = sys.modules.get("torch")
    return str(torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0)
