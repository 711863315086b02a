"""Decides the precision of a run. `engine/devices.py` only reports what the hardware supports."""

from dataclasses import dataclass
from typing import Any

from mmengine.device import get_device

from ..engine.devices import get_amp_dtype, has_bfloat16
from ..errors import UsageError
from ..muon import BatchedMuon
from ..tasks.loading import Task

AMP_BY_DEFAULT_KEY = "amp_by_default"
"""Stores `Precision.is_default` in a saved config and in a checkpoint's `meta`."""

_FLOAT32_WRAPPER = "OptimWrapper"
_AMP_WRAPPERS = {"cpu": "CpuAmpOptimWrapper", "cuda": "AmpOptimWrapper"}


@dataclass(frozen=True)
class Precision:
    dtype: str
    is_default: bool
    """Whether the run uses bfloat16 on any machine that supports it, without --amp."""

    def configure_optimizer(self, optimizer: Any) -> None:
        """Muon's orthogonalization runs outside autocast."""
        if isinstance(optimizer, BatchedMuon):
            optimizer.bfloat16 = self.dtype == "bfloat16"


def resolve_precision(task: Task, amp: bool | None, allow_default: bool) -> Precision:
    """Choose the precision, and set it in `optim_wrapper`.

    Args:
        amp: True for --amp and False for --no-amp. With None, an `optim_wrapper.type` that the user chose is kept.
        allow_default: whether bfloat16 may be used without --amp.
    """
    cfg = task.cfg
    was_default = cfg.pop(AMP_BY_DEFAULT_KEY, False)
    if was_default or amp is False:
        _remove_amp(task, keep_overridden_type=amp is not False)
    is_float32 = cfg.optim_wrapper.get("type", _FLOAT32_WRAPPER) == _FLOAT32_WRAPPER
    if not amp and is_float32 and "dtype" in cfg.optim_wrapper:
        raise UsageError("optim_wrapper.dtype is the type that --amp computes in. Pass --amp too.")
    is_unspecified = amp is None and is_float32 and "optim_wrapper.type" not in task.overrides
    is_default = is_unspecified and (allow_default or was_default) and task.training.is_accurate_in_bfloat16
    if is_default:
        cfg[AMP_BY_DEFAULT_KEY] = True
    if amp or (is_default and has_bfloat16(get_device())):
        cfg.merge_from_dict({"optim_wrapper": _create_amp_wrapper(cfg.optim_wrapper.get("dtype"))})
    wrapper_dtype = "float16" if cfg.optim_wrapper.get("type") == _AMP_WRAPPERS["cuda"] else "float32"
    return Precision(cfg.optim_wrapper.get("dtype", wrapper_dtype), is_default)


def _remove_amp(task: Task, keep_overridden_type: bool) -> None:
    """Keys that this command's `--cfg-options` set are kept."""
    wrapper = task.cfg.optim_wrapper
    keep_type = keep_overridden_type and "optim_wrapper.type" in task.overrides
    if wrapper.get("type") in _AMP_WRAPPERS.values() and not keep_type:
        wrapper.type = _FLOAT32_WRAPPER
    for key in ("dtype", "loss_scale"):
        if not any(override.startswith(f"optim_wrapper.{key}") for override in task.overrides):
            wrapper.pop(key, None)


def _create_amp_wrapper(dtype: str | None) -> dict[str, Any]:
    supported_dtype = get_amp_dtype(get_device())  # raises UsageError if there is none
    wrapper: dict[str, Any] = {"type": _AMP_WRAPPERS[get_device()], "dtype": dtype or supported_dtype}
    if get_device() == "cuda":  # bfloat16 has the range of float32, and needs no loss scale
        wrapper["loss_scale"] = {"enabled": wrapper["dtype"] == "float16"}
    return wrapper
