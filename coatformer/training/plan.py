"""Resolves a recipe, a dataset and the options into the plan of a run."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.device import get_device
from mmengine.dist import get_world_size

from ..data.description import DataSet, Labels
from ..engine.devices import describe_device
from ..engine.overrides import apply_data_overrides
from ..engine.processes import run_on_main_process
from ..errors import UsageError, pluralize
from ..tasks.dataset_record import DatasetRecord
from ..tasks.loaders import compute_dataloader_overrides
from ..tasks.loading import Task
from ..tasks.sizes import get_input_size
from ..weights.migrations import migrate_resumed_config
from ..weights.spec import ModelSpec
from ..weights.store import SPEC_KEY, StoredModel
from .augmentation import AUGMENT_KEY, resolve_augmentation
from .flips import FLIPS_KEY, apply_flips, resolve_flips
from .initial_weights import INITIAL_WEIGHTS_KEY, InitialWeights, resolve_initial_weights
from .options import TrainingOptions
from .precision import AMP_BY_DEFAULT_KEY, Precision, resolve_precision
from .run_directory import ANNOTATIONS, DATASET_RECORD
from .saved_config import get_data_root, relocate_annotations
from .schedule import EARLY_STOPPING_KEY, compute_schedule_overrides, describe_ema, resolve_early_stopping
from .training_data import (
    FILE_LABELS_KEY,
    IS_ANALYZED_KEY,
    TrainingData,
    get_file_labels,
    inspect_config_data,
    read_user_data,
)

logger = logging.getLogger(__name__)

# The plan derives these keys, but a value in `--cfg-options` takes precedence.
_OVERRIDABLE_KEYS = ("optim_wrapper.optimizer.lr", "train_cfg.val_interval", "default_hooks.checkpoint.interval")


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that is decided before a run starts. `task.cfg` is the resolved config."""

    task: Task
    dataset: DataSet | None
    """None if the config itself names the dataset, or if the run keeps its annotation files."""
    record: DatasetRecord
    spec: ModelSpec | None
    """None for a model that a model directory cannot describe."""
    initial_weights: InitialWeights
    precision: Precision
    flips: str | None
    """None if the flips are as the config has them."""
    augment: str | None
    """None if the augmentation is as the config has it."""
    file_labels: Labels | None
    """See `TrainingData.file_labels`."""
    fingerprints: dict[str, str]
    """What a resumed run must share with its checkpoint, besides `spec`."""
    decisions: list[str]
    """Messages for the log and the report."""

    @property
    def early_stopping_epochs(self) -> int | None:
        return self.task.cfg.get(EARLY_STOPPING_KEY)

    def load_initial_weights(self, model: Any) -> None:
        if (stored := self.initial_weights.model) and not self.initial_weights.is_in_init_cfg:
            training, names = self.task.training, self.record.labels.names
            has_same_classes = stored.spec is None or stored.spec.labels.names == names
            if not has_same_classes and (remapped := training.remap_classes(model, stored, names)):
                logger.info("The class layers keep their rows, matched by name.")
                stored, has_same_classes = remapped, True
            logger.info(training.load_initial_weights(model, stored, has_same_classes))
        self.initial_weights.model = None  # releases the tensors

    def create_checkpoint_meta(self) -> dict[str, Any]:
        return {
            SPEC_KEY: self.spec and self.spec.to_json(),
            INITIAL_WEIGHTS_KEY: self.initial_weights.uri,
            IS_ANALYZED_KEY: self.record.is_analyzed,
            AMP_BY_DEFAULT_KEY: self.precision.is_default,
            FLIPS_KEY: self.flips,
            AUGMENT_KEY: self.augment,
            FILE_LABELS_KEY: self.file_labels and asdict(self.file_labels),
            EARLY_STOPPING_KEY: self.early_stopping_epochs,
            **self.fingerprints,
        }


def make_plan(task: Task, flags: TrainingOptions, resumed: StoredModel | None = None) -> TrainingPlan:
    """Derive each value once, and set it in the task's config. Nothing is written."""
    cfg, annotation_directory = task.cfg, Path(task.cfg.work_dir, ANNOTATIONS).resolve()
    if resumed and not cfg.get("resolved"):
        for key in migrate_resumed_config(cfg, resumed.meta, task.overrides):
            logger.info("The run began without %s, and resumes without it.", key)
    initial_weights = resolve_initial_weights(task, flags, resumed)
    if flags.data is None:
        data = inspect_config_data(task, flags)
    else:
        data = run_on_main_process(
            lambda: read_user_data(task, flags, resumed, initial_weights, annotation_directory),
            TrainingData.remove_samples,
        )
    dataset, analysis = data.dataset, data.analysis
    decisions = [*(dataset.notes if dataset else []), *(analysis.notes if analysis else [])]
    has_data_defaults = bool(dataset) and not cfg.get("resolved")
    allow_default_amp = resumed.meta[AMP_BY_DEFAULT_KEY] if resumed else has_data_defaults
    augment = resolve_augmentation(task, flags.augment, resumed)
    flips = resolve_flips(
        task, flags.flips or ("none" if flags.augment == "none" else None), resumed, has_data_defaults
    )
    if early_stopping_epochs := resolve_early_stopping(cfg, flags, resumed):
        cfg[EARLY_STOPPING_KEY] = early_stopping_epochs

    size = (analysis.tiling if analysis else None) or data.size or flags.size
    with_mask = dataset.has_outlines if dataset else True
    task.config.adapt(size, data.record.labels, with_mask, resumed or initial_weights.model)
    if dataset and dataset.root == get_data_root(cfg) and not flags.size:
        # A saved config already has the settings for this dataset, and the user may have edited them.
        relocate_annotations(cfg, annotation_directory)
        task.data.set_datasets(dataset, annotation_directory)
    elif dataset:
        task.use_dataset(dataset, annotation_directory)
        cfg.own_data = str(annotation_directory / DATASET_RECORD)
        if analysis:
            task.data.apply_analysis(analysis)
        apply_data_overrides(cfg, task.overrides)
    if augment and (flags.augment or not cfg.get("resolved")):  # a saved config has it already, and may be edited
        task.config.set_augmentation(augment)
        decisions.append(f"The augmentation level is {augment}.")
    if flips:
        apply_flips(task, flips)
    if flips == "none" and not flags.flips and augment != "none":
        decisions.append(
            "Flips are off, because a mirror image may have another label, as with left and right. If it cannot, "
            "--flips horizontal may raise the score."
        )
    _configure_backbone_checkpointing(task)
    decisions += initial_weights.apply_to_config(task)
    cfg.merge_from_dict(
        compute_schedule_overrides(task, flags, data.epoch_size)
        | compute_dataloader_overrides(task.config)
        | _compute_runtime_overrides(task, flags)
        | {key: value for key, value in task.overrides.items() if key in _OVERRIDABLE_KEYS}
    )
    precision = resolve_precision(task, flags.amp, allow_default_amp)
    if cfg.get("test_dataloader") and "pipeline" in cfg.test_dataloader.dataset:
        cfg.test_pipeline = cfg.test_dataloader.dataset.pipeline  # mmseg's inference functions read this key
    decisions += [*describe_ema(cfg), _describe_run(task, precision)]

    spec: ModelSpec | None = None
    try:
        spec = _create_spec(task, data, initial_weights, resumed)
    except ValueError as reason:
        decisions.append(f"This run leaves checkpoints but no model directory, because {reason}.")
    return TrainingPlan(
        task=task,
        dataset=None if data.is_stored else dataset,
        record=data.record,
        spec=spec,
        initial_weights=initial_weights,
        precision=precision,
        flips=flips,
        augment=augment,
        file_labels=data.file_labels or get_file_labels(resumed),
        fingerprints=task.training.compute_fingerprints(),
        decisions=decisions,
    )


def _compute_runtime_overrides(task: Task, flags: TrainingOptions) -> dict[str, Any]:
    has_constant_size = task.training.has_constant_input_size
    overrides: dict[str, Any] = {} if flags.seed is None else {"randomness.seed": flags.seed}
    hook = task.cfg.default_hooks.checkpoint
    if isinstance(save_best := hook.get("save_best"), str) and save_best in task.evaluation.key_metrics:
        overrides["default_hooks.checkpoint.rule"] = hook.get("rule") or "greater"  # mmengine knows only some names
    if flags.compile:
        overrides["compile"] = task.cfg.get("compile") or {"dynamic": not has_constant_size}
    if get_device() == "cuda" and has_constant_size and "env_cfg.cudnn_benchmark" not in task.overrides:
        overrides["env_cfg.cudnn_benchmark"] = True
    return overrides


def _configure_backbone_checkpointing(task: Task) -> None:
    """Replace mmengine's `activation_checkpointing` of the backbone, which yields no gradients, with `with_cp`."""
    for key in ("activation_checkpointing", "efficient_conv_bn_eval"):
        names = task.cfg.get(key) or []
        names = [names] if isinstance(names, str) else list(names)
        if key == "activation_checkpointing" and "backbone" in names and "model_name" in task.config.backbone:
            task.config.backbone["with_cp"] = True
            task.cfg[key] = names = [name for name in names if name != "backbone"]
        if backbone_names := [name for name in names if name.partition(".")[0] == "backbone"]:
            raise UsageError(
                f"{key} would leave {backbone_names[0]} untrained. To save memory, set model.backbone.with_cp=True."
            )


def _create_spec(
    task: Task, data: TrainingData, initial_weights: InitialWeights, resumed: StoredModel | None
) -> ModelSpec:
    record, predecessor = data.record, resumed or initial_weights.model
    # A dataset that the config names has no split record. The initial weights' training images still count.
    split = record.split or (predecessor.spec.split if predecessor and predecessor.spec else None)
    origin = task.training.create_origin(initial_weights.model, record.image_count or data.epoch_size)
    if initial_weights.resumed_origin:
        origin = replace(initial_weights.resumed_origin, teacher=origin.teacher)
    spec = replace(task.config.create_spec(record.labels), split=split, origin=origin, pixels=record.pixels)
    spec.validate()
    return spec


def _describe_run(task: Task, precision: Precision) -> str:
    cfg = task.cfg
    loop, wrapper = cfg.train_cfg, cfg.optim_wrapper
    length = pluralize(loop.max_epochs, "epoch") if "max_epochs" in loop else f"{loop.max_iters} iterations"
    if cfg.get(EARLY_STOPPING_KEY):
        length = f"at most {length}"
    batch = f"batches of {cfg.train_dataloader.batch_size}"
    if get_world_size() > 1:
        batch += f" in each of {get_world_size()} processes"
    if wrapper.get("accumulative_counts", 1) > 1:
        batch += f", accumulated over {wrapper.accumulative_counts} steps"
    optimizer = f"{wrapper.optimizer.type} at a learning rate of {wrapper.optimizer.get('lr', 0):.3g}"
    workers = pluralize(cfg.train_dataloader.num_workers, "loading worker")
    return (
        f"Training on {describe_device(get_device())} in {precision.dtype} for {length} at size {get_input_size(cfg)}, "
        f"in {batch}, with {optimizer} and {workers}."
    )
