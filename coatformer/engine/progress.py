"""A run's progress bar, the curves for its report, and an error when the loss diverges."""

import logging
import math
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from tqdm import tqdm

from ..errors import DivergedError
from . import heartbeat
from .amp import scales_loss
from .metrics import format_metrics

logger = logging.getLogger(__name__)

HISTORY = "history"
"""Where the message hub keeps the curves, `{name: [(iteration, value), ...]}`. They are saved with each checkpoint."""

_CURVE_POINT_COUNT = 200
_MAX_OVERFLOWS = 20  # consecutive ones, where a GradScaler skips their steps


@HOOKS.register_module()
class ProgressHook(Hook):
    """A progress bar on a terminal, and elsewhere a log line every 30 seconds. A slow start is logged in both."""

    priority = "HIGHEST"  # before mmengine's RuntimeInfoHook reads the losses

    def __init__(self) -> None:
        self.bar: Any = None
        self.losses: list[float] = []
        self.clipping_outputs: dict[str, Any] = {}
        self.pending_outputs: tuple[dict[str, Any], Any] | None = None
        self.smoothed_loss, self.overflow_count = math.nan, 0
        self.next_log_time = time.monotonic() + heartbeat.INTERVAL_SECONDS
        self.heartbeat_stack = ExitStack()

    def before_train(self, runner: Any) -> None:
        self.start_time, self.first_iter = time.monotonic(), runner.iter
        # Compilation and cuDNN's search make the first step much slower than the others.
        self.is_first_step_typical = next(runner.model.parameters()).is_cpu and not runner.cfg.get("compile")
        self._start_heartbeat(lambda seconds: f"Still preparing the first iteration, after {seconds:.0f} s.")
        if next(runner.model.parameters()).is_cuda and hasattr(runner.optim_wrapper, "clip_func"):
            self._intercept_gradient_norm(runner.optim_wrapper)
        if is_main_process() and sys.stderr.isatty():
            columns, rows = shutil.get_terminal_size()  # tqdm hides its bar where a container's terminal has no size
            layout = {"bar_format": "{percentage:3.0f}%|{bar}| {desc}", "ncols": columns - 1, "nrows": rows or 24}
            self.bar = tqdm(total=runner.max_iters, initial=runner.iter, leave=False, **layout)

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if runner.iter == self.first_iter:
            self.start_time = time.monotonic()
            self._start_heartbeat(lambda seconds: self._describe_first_step(runner, seconds))

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.heartbeat_stack.close()
        if outputs["loss"].is_cuda:
            self._delay_outputs(outputs, is_last=runner.iter + 1 == runner.max_iters)
        iteration, loss = runner.iter + 1, float(outputs["loss"].detach())
        self.overflow_count = 0 if math.isfinite(loss) else self.overflow_count + 1
        if self.overflow_count > (_MAX_OVERFLOWS if scales_loss(runner) else 0):
            raise DivergedError(f"the loss became {loss} at iteration {iteration}")
        if self.overflow_count:
            return
        self.smoothed_loss = loss if math.isnan(self.smoothed_loss) else 0.9 * self.smoothed_loss + 0.1 * loss
        self.losses.append(loss)
        if len(self.losses) >= runner.max_iters / _CURVE_POINT_COUNT or iteration == runner.max_iters:
            self._record_loss(runner, iteration)

        status = f"{self._format_position(runner, iteration)}  loss {self.smoothed_loss:.3f}"
        timed_count = iteration - self.first_iter - 1  # later estimates exclude the first step
        if timed_count or self.is_first_step_typical:
            remaining = (time.monotonic() - self.start_time) / max(1, timed_count) * (runner.max_iters - iteration)
            status += f"  {tqdm.format_interval(remaining)} left"
        self._show_status(status, always=not timed_count or iteration == runner.max_iters)
        if not timed_count:
            self.start_time = time.monotonic()
            self.next_log_time = self.start_time + heartbeat.FIRST_INTERVAL_SECONDS
        if self.bar is not None:
            self.bar.update()

    def before_val_epoch(self, runner: Any) -> None:
        self.heartbeat_stack.close()
        self._record_loss(runner, runner.iter)

    def after_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._show_status(f"validating, batch {batch_idx + 1}/{len(runner.val_dataloader)}")

    def after_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._show_status(f"scoring, batch {batch_idx + 1}/{len(runner.test_dataloader)}")

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        scalars = {name: float(value) for name, value in (metrics or {}).items() if isinstance(value, int | float)}
        self._record_values(runner, runner.iter, scalars)
        with tqdm.external_write_mode():
            logger.info("Validation after iteration %d: %s", runner.iter, format_metrics(scalars))

    def after_train(self, runner: Any) -> None:
        self.close()

    def close(self) -> None:
        self.heartbeat_stack.close()
        if self.bar is not None:
            self.bar.close()

    def _start_heartbeat(self, format_message: Callable[[float], str]) -> None:
        self.heartbeat_stack.close()
        self.heartbeat_stack.enter_context(heartbeat.log_heartbeat(format_message))

    def _describe_first_step(self, runner: Any, seconds: float) -> str:
        message, count = f"Still in the first iteration, after {seconds:.0f} s", runner.max_iters - self.first_iter
        if not self.is_first_step_typical:
            return f"{message}. Later ones are faster."
        return f"{message}. At this speed, {count} iterations take more than {tqdm.format_interval(seconds * count)}."

    def _record_loss(self, runner: Any, iteration: int) -> None:
        if self.losses:
            self._record_values(runner, iteration, {"loss": sum(self.losses) / len(self.losses)})
            self.losses.clear()

    def _intercept_gradient_norm(self, optim_wrapper: Any) -> None:
        """mmengine would log the norm at once, which waits for the backward pass. It is logged with the losses."""
        clip_gradients = optim_wrapper.clip_func

        def clip_and_store_norm(*args: Any, **kwargs: Any) -> None:
            self.clipping_outputs[optim_wrapper.grad_name] = clip_gradients(*args, **kwargs)

        optim_wrapper.clip_func = clip_and_store_norm

    def _delay_outputs(self, outputs: dict[str, Any], is_last: bool) -> None:
        """Replace the step's losses with the previous step's, which all hooks can read without waiting for the GPU."""
        copies = {
            name: value.detach().to("cpu", non_blocking=True)
            for name, value in (outputs | self.clipping_outputs).items()
            if torch.is_tensor(value)
        }
        previous, self.pending_outputs = self.pending_outputs, (copies, torch.cuda.current_stream().record_event())
        copies, event = self.pending_outputs if previous is None or is_last else previous
        event.synchronize()
        outputs.update(copies)

    def _show_status(self, status: str, always: bool = False) -> None:
        if self.bar is not None:
            self.bar.set_description_str(status)
        elif always or time.monotonic() >= self.next_log_time:
            self.next_log_time = time.monotonic() + heartbeat.INTERVAL_SECONDS
            logger.info(status)

    @staticmethod
    def _format_position(runner: Any, iteration: int) -> str:
        epoch = f"epoch {runner.epoch + 1}/{runner.max_epochs}  " if runner.max_epochs > 1 else ""
        return f"{epoch}iteration {iteration}/{runner.max_iters}"

    @staticmethod
    def _record_values(runner: Any, iteration: int, values: dict[str, float]) -> None:
        history = runner.message_hub.get_info(HISTORY, {})
        for name, value in values.items():
            history.setdefault(name, []).append((iteration, value))
        runner.message_hub.update_info(HISTORY, history)
