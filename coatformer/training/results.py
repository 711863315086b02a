"""Writes a run's model directory, metrics and report after every validation, and stops the run early."""

import json
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.hooks import Hook

from ..engine.metrics import EvaluationResult, format_metrics
from ..engine.processes import defer_termination, run_on_main_process
from ..engine.progress import HISTORY
from ..engine.runner import SAVED_CONFIG
from ..errors import format_list, pluralize
from ..evaluation.evaluate import METRICS, PER_CLASS
from ..evaluation.report import REPORT
from ..inference.predictor import Predictor
from ..runtime.atomic import write_files, write_without_overwriting
from ..weights.hub import CARD
from ..weights.store import save_model_directory
from .best_checkpoint import BestCheckpoint, BestCheckpointHook
from .plan import TrainingPlan
from .report import render_report
from .run_directory import MODEL, UNFINISHED

logger = logging.getLogger(__name__)

# An unfinished run's report has example predictions only as often as keeps their share of the run's time this small.
_MAX_EXAMPLE_TIME_FRACTION = 0.05
_FIRST_EXAMPLES_SECONDS = 10


class ResultsHook(Hook):
    """Register it after `best_hook`, whose checkpoint it reads."""

    priority = "LOWEST"

    def __init__(self, plan: TrainingPlan, best_hook: BestCheckpointHook) -> None:
        self.plan, self.best_hook, self.work_dir = plan, best_hook, Path(plan.task.cfg.work_dir)
        self.result: EvaluationResult | None = None
        self.next_examples_time = time.monotonic() + _FIRST_EXAMPLES_SECONDS
        self.disposable_card: bytes | None = None
        """The content of a model card that this process has written or copied."""

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        if run_on_main_process(lambda: self._update_results(runner)):
            runner.train_loop.stop_training = True

    def finish_run(self, runner: Any) -> dict[str, float]:
        """Log the results, and return the metrics. Call it in the main process, after training."""
        result = self.result or self._write_results(runner, [], is_finished=True)
        location = f"The run is in {self.work_dir}. Open {REPORT} there for the details."
        logger.info("\n".join([*result.notes, f"Finished: {format_metrics(result.metrics)}. {location}"]))
        return result.metrics

    def _update_results(self, runner: Any) -> bool:
        """Return whether to stop early."""
        position = f"epoch {runner.epoch} of {runner.max_epochs}"
        if not runner.epoch:
            position = f"iteration {runner.iter} of {runner.max_iters}"
        epoch_limit, is_finished = self.plan.early_stopping_epochs, runner.iter >= runner.max_iters
        notes = [] if is_finished else [f"The run is not finished. These are its results up to {position}."]
        should_stop = (
            epoch_limit is not None
            and not is_finished
            and self.best_hook.count_epochs_since_improvement(runner) >= epoch_limit
        )
        if epoch_limit and should_stop:
            notes = [f"Stopped early at {position}, after {pluralize(epoch_limit, 'epoch')} without a better score."]
        self.result = self._write_results(runner, notes, is_finished or should_stop)
        return should_stop

    def _write_results(self, runner: Any, notes: list[str], is_finished: bool) -> EvaluationResult:
        """The report is rendered before any file is replaced, so that the files change together."""
        with defer_termination():
            best = self.best_hook.load_best(runner)
            result = best.result
            result.notes += notes
            if best.iteration != runner.iter:
                result.notes.append(f"The model has the weights of iteration {best.iteration}, which validated best.")
            if never_predicted := format_list(result.never_predicted, 20):
                result.notes.append(
                    f"Never predicted in validation: {never_predicted}. More images or epochs may help."
                )
            texts = {
                REPORT: self._render_report(runner, result, is_finished),
                PER_CLASS: json.dumps(result.per_class, indent=2) + "\n",
                METRICS: json.dumps(result.metrics, indent=2) + "\n",
            }
            (self.work_dir / UNFINISHED).touch()
            self._save_model(best, runner.iter)
            write_files({self.work_dir / name: text.encode(errors="backslashreplace") for name, text in texts.items()})
            if is_finished:
                (self.work_dir / UNFINISHED).unlink()
        return result

    def _render_report(self, runner: Any, result: EvaluationResult, is_finished: bool) -> str:
        spec, history, start_time = self.plan.spec, runner.message_hub.get_info(HISTORY, {}), time.monotonic()
        is_due = is_finished or start_time >= self.next_examples_time
        if not (is_due and spec and spec.labels.names and result.images):
            return render_report(self.plan, result, history, None)
        config_path = self.work_dir / SAVED_CONFIG if spec.needs_config else None
        with torch.random.fork_rng([]):  # building a model draws random numbers
            predictor = Predictor(self.best_hook.path, get_device(), config=config_path)
            report = render_report(self.plan, result, history, predictor)
        self.next_examples_time = start_time + (time.monotonic() - start_time) / _MAX_EXAMPLE_TIME_FRACTION
        return report

    def _save_model(self, best: BestCheckpoint, iteration: int) -> None:
        """A card that this process did not write may have the user's edits, so it is copied first."""
        if not self.plan.spec:
            return
        card_path = self.work_dir / MODEL / CARD
        if card_path.exists() and (card := card_path.read_bytes()) != self.disposable_card:
            write_without_overwriting(self.work_dir / f"README.before_iteration_{iteration}.md", card)
        spec = replace(self.plan.spec, thresholds=best.result.thresholds)
        save_model_directory(card_path.parent, spec, best.state_dict, best.result.metrics)
        self.disposable_card = card_path.read_bytes()
