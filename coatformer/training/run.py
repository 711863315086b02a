"""`train`: one run, from its recipe to its results."""

import contextvars
import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..engine.devices import use_device
from ..engine.heartbeat import log_heartbeat
from ..engine.matmul import use_fast_matmul
from ..engine.processes import init_distributed, run_on_main_process
from ..engine.progress import ProgressHook
from ..engine.resuming import TrainingCheckpoint
from ..engine.runner import CoAtFormerRunner
from ..errors import UsageError
from ..openmmlab.configs import translate_config_errors
from ..runtime.atomic import lock_directory, write_json
from ..tasks.base.data import listing_cache
from ..tasks.loading import Task, load_task
from . import run_directory
from .best_checkpoint import BestCheckpointHook
from .options import TrainingOptions
from .plan import TrainingPlan, make_plan
from .results import ResultsHook
from .resume_check import find_checkpoint, validate_same_run
from .run_directory import Run
from .saved_config import relocate_saved_config, restore_data_flags

logger = logging.getLogger(__name__)


def train(recipe: str | Path, **options: Any) -> Run:
    """Train a recipe. `options` are the flags of `coatformer train`, as in `train(name, data="photos", epochs=5)`."""
    flags = TrainingOptions(**options)
    task = load_task(recipe, flags.cfg_options, own_data=flags.data is not None)
    relocate_saved_config(task)
    task.cfg.work_dir = str(flags.work_dir or task.cfg.get("work_dir") or Path("work_dirs", Path(recipe).stem))
    with use_device(flags.device), use_fast_matmul():
        return contextvars.copy_context().run(_run_training, task, flags)


def _run_training(task: Task, flags: TrainingOptions) -> Run:
    listing_cache.set({})
    work_dir, resume = Path(task.cfg.work_dir), _pop_resume(task.cfg, flags)
    init_distributed(task.cfg, flags.launcher)
    run_directory.validate_outside_data_root(work_dir, flags.data)
    checkpoint_path = run_on_main_process(lambda: find_checkpoint(work_dir, resume))
    checkpoint = TrainingCheckpoint.read(checkpoint_path) if checkpoint_path else None
    with translate_config_errors(), log_heartbeat(lambda seconds: f"Still reading the data, after {seconds:.0f} s."):
        if not checkpoint:
            flags = restore_data_flags(task.cfg, flags)
            run_directory.validate_outside_data_root(work_dir, flags.data)
        plan = make_plan(task, flags, checkpoint.model if checkpoint else None)

    with ExitStack() as stack:
        run_on_main_process(lambda: _acquire_work_dir(work_dir, resume, plan, checkpoint, stack))
        runner = _build_runner(plan, checkpoint)
        best_hook = BestCheckpointHook(task.evaluation.key_metrics, plan.spec, plan.record.validation_digest)
        progress_hook, results_hook = stack.enter_context(closing(ProgressHook())), ResultsHook(plan, best_hook)
        for hook in (*task.training.create_hooks(), progress_hook, best_hook, results_hook):
            runner.register_hook(hook)
        runner.train()
        runner.validate_last_weights()
        metrics = run_on_main_process(lambda: results_hook.finish_run(runner))
    return Run(work_dir, metrics)


def _pop_resume(cfg: Config, flags: TrainingOptions) -> bool | Path | str:
    """Return --resume, or else mmengine's `resume` and `load_from`, which the runner must not see."""
    resume = flags.resume or cfg.get("resume", False)
    if cfg.get("resume") and cfg.get("load_from") and not flags.resume:
        resume = cfg.pop("load_from")
    cfg.resume = False
    return resume


def _acquire_work_dir(
    work_dir: Path,
    resume: bool | Path | str,
    plan: TrainingPlan,
    checkpoint: TrainingCheckpoint | None,
    stack: ExitStack,
) -> None:
    """Lock `work_dir` until `stack` closes, start its log, and write the annotation files."""
    lock_message = f"another command is training in {work_dir} (see its .lock). Pass another --work-dir."
    stack.enter_context(lock_directory(work_dir, lock_message))
    if find_checkpoint(work_dir, resume) != (checkpoint and checkpoint.path):
        raise UsageError(f"another command trained in {work_dir} while this one read its data. Repeat the command.")
    if checkpoint:
        validate_same_run(plan, checkpoint)
    stack.enter_context(run_directory.log_to_file(work_dir))
    logger.info("\n".join(plan.decisions))
    if plan.dataset:
        annotation_directory = work_dir / run_directory.ANNOTATIONS
        plan.task.data.write_annotations(plan.dataset, annotation_directory)
        write_json(annotation_directory / run_directory.DATASET_RECORD, plan.record.to_json())
        plan.dataset.train.clear()  # the dataloader reads them from the file, and COCO's take gigabytes


def _build_runner(plan: TrainingPlan, checkpoint: TrainingCheckpoint | None) -> CoAtFormerRunner:
    task = plan.task
    with translate_config_errors():
        runner = CoAtFormerRunner.from_cfg(task.cfg)
        runner.prepare_training(plan.create_checkpoint_meta(), plan.load_initial_weights, checkpoint)
    listing_cache.get().clear()
    plan.precision.configure_optimizer(getattr(runner.optim_wrapper, "optimizer", None))
    task.training.prepare_model(runner.bare_model)
    runner.predict_fn = task.evaluation.create_predict_fn(runner.bare_model, "val")
    return runner
