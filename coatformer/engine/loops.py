"""Validation and test loops that predict through the runner, so that a task can supply the prediction function."""

from typing import Any

import torch
from mmengine import runner
from mmengine.runner import autocast


class ValLoop(runner.ValLoop):
    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        if self.runner.predict_fn:
            _run_iteration(self, "val", idx, data_batch)
        else:
            super().run_iter(idx, data_batch)


class TestLoop(runner.TestLoop):
    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        if self.runner.predict_fn:
            _run_iteration(self, "test", idx, data_batch)
        else:
            super().run_iter(idx, data_batch)


def is_standard_loop(loop_config: dict[str, Any] | None) -> bool:
    return (loop_config or {}).get("type") in (None, "ValLoop", "TestLoop")


def _run_iteration(loop: Any, split: str, batch_index: int, batch: Any) -> None:
    loop.runner.call_hook(f"before_{split}_iter", batch_idx=batch_index, data_batch=batch)
    with autocast(enabled=loop.fp16):
        outputs = loop.runner.predict_batch(batch)
    loop.evaluator.process(data_samples=outputs, data_batch=batch)
    loop.runner.call_hook(f"after_{split}_iter", batch_idx=batch_index, data_batch=batch, outputs=outputs)
