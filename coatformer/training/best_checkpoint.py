"""The weights with the best validation score, which become the run's model."""

import io
import math
from collections import Counter
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from ..engine.metrics import EvaluationResult, get_loop_result
from ..engine.processes import run_on_main_process
from ..runtime.atomic import write_files
from ..weights.checkpoints import StateDict, read_checkpoint
from ..weights.migrations import migrate_state_dict
from ..weights.spec import ModelSpec
from ..weights.store import SPEC_KEY

BEST_CHECKPOINT = "best.pth"


class BestCheckpoint(NamedTuple):
    state_dict: StateDict
    result: EvaluationResult
    iteration: int


class BestCheckpointHook(Hook):
    """Save the state dict and metrics with the best validation score to `best.pth`. On a tie, keep the later one.

    The score is the checkpoint hook's `save_best`, or else the first of `key_metrics` that the run reports.
    """

    priority = "LOWEST"  # after EMAHook has swapped the averaged weights out again

    def __init__(self, key_metrics: tuple[str, ...], spec: ModelSpec | None, validation_digest: str | None) -> None:
        self.key_metrics, self.spec, self.validation_digest = key_metrics, spec, validation_digest
        self.best_score = -math.inf
        self.improvement_progress = 0
        """The result of `_get_progress` when `best_score` was first reached."""
        self.latest_result: EvaluationResult | None = None
        """The result of the latest validation, if that was the best."""

    def before_train(self, runner: Any) -> None:
        self.path = Path(runner.work_dir, BEST_CHECKPOINT)
        self.criterion = [self.validation_digest, str(runner.cfg.default_hooks.checkpoint.get("save_best"))]
        if not runner.resumed:
            return
        if is_main_process() and self.path.exists():
            checkpoint = read_checkpoint(self.path)
            if checkpoint["criterion"] == self.criterion and checkpoint["progress"] <= _get_progress(runner):
                self.best_score = checkpoint["merit"]
                self.improvement_progress = checkpoint.get("improvement_progress", checkpoint["progress"])
            else:  # the validation labels have changed, or the run has resumed from an earlier checkpoint
                self.path.replace(self.path.with_name(f"superseded_{BEST_CHECKPOINT}"))
        # A checkpoint is saved before its validation, which may have been interrupted.
        position = runner.epoch or runner.iter
        if runner.val_loop and position and position % runner.train_loop.val_interval == 0:
            runner.val_loop.run()

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        run_on_main_process(lambda: self._save_if_best(runner, metrics or {}))

    def count_epochs_since_improvement(self, runner: Any) -> float:
        """A tie is no improvement."""
        progress_per_epoch = 1 if runner.epoch else len(runner.train_dataloader.dataset)
        return (_get_progress(runner) - self.improvement_progress) / progress_per_epoch

    def _save_if_best(self, runner: Any, metrics: dict[str, float]) -> None:
        score = self._compute_score(runner, metrics)
        if score < self.best_score:
            self.latest_result = None
            return
        if score > self.best_score:
            self.improvement_progress = _get_progress(runner)
        self.best_score, result = score, get_loop_result(runner.val_loop, metrics)
        spec_json = self.spec and replace(self.spec, thresholds=result.thresholds).to_json()
        float_metrics = {name: float(value) for name, value in result.metrics.items() if isinstance(value, Real)}
        dataset_meta = runner.train_dataloader.dataset.metainfo
        checkpoint = {
            "state_dict": runner.get_validated_state_dict(),
            "meta": {SPEC_KEY: spec_json, "iter": runner.iter, "dataset_meta": dataset_meta},
            "merit": score,
            "criterion": self.criterion,
            "progress": _get_progress(runner),
            "improvement_progress": self.improvement_progress,
            "scores": vars(result) | {"metrics": float_metrics, "confusion": dict(result.confusion)},
        }
        buffer = io.BytesIO()  # PyTorch's own file writer reports a full disk as an assertion failure
        torch.save(checkpoint, buffer)
        write_files({self.path: buffer.getbuffer()})
        self.latest_result = replace(result, metrics=float_metrics, notes=list(result.notes))

    def load_best(self, runner: Any) -> BestCheckpoint:
        """Call it before the next training step. A run without validation returns its last weights."""
        if self.latest_result or self.best_score == -math.inf:
            result = self.latest_result or EvaluationResult({})
            return BestCheckpoint(runner.get_validated_state_dict(), result, runner.iter)
        checkpoint = read_checkpoint(self.path)
        migrate_state_dict(checkpoint["state_dict"])
        result = EvaluationResult(**checkpoint["scores"] | {"confusion": Counter(checkpoint["scores"]["confusion"])})
        return BestCheckpoint(checkpoint["state_dict"], result, checkpoint["meta"]["iter"])

    def _compute_score(self, runner: Any, metrics: dict[str, float]) -> float:
        """Higher is better. Without a key metric, the latest iteration is the best."""
        hook_config = runner.cfg.default_hooks.checkpoint
        save_best = hook_config.get("save_best")
        names = (
            name for key in (save_best, *self.key_metrics) for name in metrics if key in (name, name.split("/")[-1])
        )
        if (name := next(names, None)) is None:
            return float(runner.iter)
        is_lower_better = name == save_best and (hook_config.get("rule") == "less" or "loss" in name)
        return -float(metrics[name]) if is_lower_better else float(metrics[name])


def _get_progress(runner: Any) -> int:
    """In epochs or images, so that it is independent of the batch size."""
    return runner.epoch or runner.iter * runner.cfg.train_dataloader.batch_size * runner.world_size
