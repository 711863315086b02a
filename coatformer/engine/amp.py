"""Mixed precision: on a CPU, which mmengine's `AmpOptimWrapper` refuses, and with a loss scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import nn

from ..errors import UsageError


@OPTIM_WRAPPERS.register_module()
class CpuAmpOptimWrapper(OptimWrapper):
    """The forward pass in bfloat16. That has the range of float32, so the loss needs no scaling."""

    def __init__(self, dtype: str = "bfloat16", **kwargs: Any) -> None:
        if dtype != "bfloat16":
            raise UsageError(f"on a CPU, optim_wrapper.dtype must be bfloat16, not {dtype}")
        super().__init__(**kwargs)

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield


class OverflowHook(Hook):
    """Restores BatchNorm's statistics after a step that overflowed. A GradScaler protects only the parameters."""

    priority = "HIGH"

    def before_train(self, runner: Any) -> None:
        self.buffers = [buffer for buffer in runner.model.buffers() if buffer.is_floating_point()]
        if self.buffers:
            self.backup = torch.cat([buffer.flatten() for buffer in self.buffers])
            chunks = self.backup.split([buffer.numel() for buffer in self.buffers])
            self.backup_views = [chunk.view_as(buffer) for chunk, buffer in zip(chunks, self.buffers, strict=True)]

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.buffers:  # the device chooses between the two, so that the host does not synchronize with it
            values = torch.cat([buffer.flatten() for buffer in self.buffers])
            torch.where(values.isfinite().all(), values, self.backup, out=self.backup)
            torch._foreach_copy_(self.buffers, self.backup_views)


def scales_loss(runner: Any) -> bool:
    scaler = getattr(runner.optim_wrapper, "loss_scaler", None)
    return bool(scaler and scaler.is_enabled())
