"""A run's batch size, learning rate and schedule, from the recipe, the number of images and the options."""

import math
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import get_world_size

from ..errors import UsageError, require_integer
from ..openmmlab.configs import find_by_type
from ..tasks.loading import Task
from ..weights.store import StoredModel
from .options import TrainingOptions

EARLY_STOPPING_KEY = "early_stopping_epochs"
"""Stores the result of `resolve_early_stopping` in the config and in a checkpoint's `meta`."""

_MIN_REDUCED_BATCH_SIZE, _MIN_EPOCH_STEPS = 8, 8
_MAX_WARM_UP_FRACTION = 0.1  # of a run that is not the recipe's own
_MIN_EMA_TIME_CONSTANTS = 10  # at least, so that the first weights keep a share of e⁻¹⁰ in a moving average
_VALIDATION_COUNT = 4  # in a run whose length comes from `own_data_budget`
# Their arguments describe one step, so converting their steps from epochs to iterations would change their meaning.
_PER_STEP_SCHEDULERS = ("Exponential", "CosineRestart", "ReduceOnPlateau")

Overrides = dict[str, Any]


@dataclass
class RunLength:
    """mmengine counts each of the accumulated batches as an iteration."""

    epochs: int | None
    iterations: int
    epoch_length: int
    iteration_scale: int
    """By how much accumulation lengthens what the config counts in iterations."""


def compute_schedule_overrides(task: Task, flags: TrainingOptions, images: int) -> Overrides:
    """Return overrides for `Config.merge_from_dict`. The resulting config yields the same overrides again."""
    cfg = task.cfg
    batch = _choose_batch_size(task, images, flags.batch_size)
    accumulation, lr_overrides = _scale_learning_rate(cfg, flags, batch * get_world_size())
    length, loop_config = _compute_length(cfg, flags, images, batch, 1 if cfg.get("resolved") else accumulation)
    overrides = {
        "train_dataloader.batch_size": batch,
        "resolved": {"iterations": length.iterations},
        **lr_overrides,
        **loop_config,
    }
    if cfg.get(EARLY_STOPPING_KEY):  # validate, and save a checkpoint to resume from, after every epoch
        interval = 1 if length.epochs else length.epoch_length
        loop_config["train_cfg"]["val_interval"] = interval
        loop_config["default_hooks.checkpoint"].update(interval=interval, by_epoch=bool(length.epochs))
    is_custom_length = flags.data is not None or bool(flags.epochs)
    has_new_length = cfg.get("resolved", overrides["resolved"]).get("iterations") not in (None, length.iterations)
    if (
        is_custom_length
        or has_new_length
        or length.iteration_scale > 1
        or find_by_type(cfg.get("param_scheduler"), "CyclicalLR")
    ):
        overrides["param_scheduler"] = _rescale_schedulers(cfg, length, is_custom_length)
    hooks = [_rescale_hook(hook, cfg, length) for hook in cfg.get("custom_hooks") or []]
    if cfg.get("ema_decay") is not None:
        hooks = [hook for hook in hooks if hook["type"] != "EMAHook"]
        hooks.append(_create_ema_hook(cfg.ema_decay, accumulation, length.iterations))
    if hooks:
        overrides["custom_hooks"] = hooks
    return overrides


def resolve_early_stopping(cfg: Config, flags: TrainingOptions, resumed: StoredModel | None) -> int | None:
    """Return the number of epochs without a better validation score after which the run stops, or None."""
    require_integer(EARLY_STOPPING_KEY, cfg.get(EARLY_STOPPING_KEY), range(1, 10**6))
    resumed_epochs = resumed.meta.get(EARLY_STOPPING_KEY) if resumed else None
    epochs = flags.early_stopping_epochs or cfg.get(EARLY_STOPPING_KEY, resumed_epochs)
    if epochs and not cfg.get("val_dataloader"):
        raise UsageError("--early-stopping-epochs needs validation, and the config has no val_dataloader")
    return epochs


def describe_ema(cfg: Config) -> list[str]:
    text = "A moving average of the weights, with a decay of {:.6g}, is validated and saved."
    return [text.format(1 - cfg.custom_hooks[-1]["momentum"])] if cfg.get("ema_decay") else []


def _choose_batch_size(task: Task, images: int, requested_size: int | None) -> int:
    """No larger than the data, and never one image where BatchNorm may see a single value."""
    cfg, samples_per_rank = task.cfg, max(1, images // get_world_size())
    # A recipe's batch of 128 would leave a dataset of 200 images one step in each epoch.
    max_size = (
        samples_per_rank if cfg.get("resolved") else max(_MIN_REDUCED_BATCH_SIZE, samples_per_rank // _MIN_EPOCH_STEPS)
    )
    batch = min(samples_per_rank, requested_size or min(cfg.train_dataloader.batch_size, max_size))
    if batch < task.training.min_batch_size and not (
        get_world_size() > 1 and get_device() == "cuda" and cfg.get("sync_bn")
    ):
        cause = "Pass --batch-size 2 or more." if samples_per_rank > 1 else f"There is only {images} to train on."
        raise UsageError(f"this model needs at least two images in a batch, because of its BatchNorm layers. {cause}")
    return batch


def _scale_learning_rate(cfg: Config, flags: TrainingOptions, batch: int) -> tuple[int, Overrides]:
    """Reach the recipe's batch size by accumulation, or scale the learning rate. Also return the step count."""
    scaling, wrapper = cfg.get("auto_scale_lr", {}), cfg.optim_wrapper
    base_batch_size, is_linear = scaling.get("base_batch_size"), flags.auto_scale_lr or scaling.get("enable")
    steps = wrapper.get("accumulative_counts", 1)
    if is_linear and not base_batch_size:
        raise UsageError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config")
    if not base_batch_size or "lr" not in wrapper.get("optimizer", {}):
        return steps, {}
    if not (flags.data is not None or is_linear or "accumulative_counts" in wrapper):
        steps = max(1, round(base_batch_size / batch))
    # Linear is what --auto-scale-lr means in mmdet, and suits SGD. The square root suits adaptive optimizers.
    power = 1 if is_linear or wrapper.optimizer.type == "SGD" else 0.5
    return steps, {
        "optim_wrapper.optimizer.lr": wrapper.optimizer.lr * (batch * steps / base_batch_size) ** power,
        "optim_wrapper.accumulative_counts": steps,
        "auto_scale_lr": {"enable": False, "base_batch_size": batch * steps},
    }


def _compute_length(
    cfg: Config, flags: TrainingOptions, images: int, batch: int, iteration_scale: int
) -> tuple[RunLength, Overrides]:
    loop_config, epochs = cfg.train_cfg, flags.epochs or cfg.train_cfg.get("max_epochs")
    checkpoint_hook = dict(cfg.get("default_hooks", {}).get("checkpoint") or {"type": "CheckpointHook", "interval": 1})
    if checkpoint_hook.get("max_keep_ckpts") == 1:  # mmengine deletes the oldest before it writes the newest
        checkpoint_hook["max_keep_ckpts"] = 2
    overrides: Overrides = {"default_hooks.checkpoint": checkpoint_hook}
    interval, drop_last = (
        loop_config.get("val_interval", 1 if "max_epochs" in loop_config else 1000),
        cfg.train_dataloader.get("drop_last"),
    )
    if flags.data is not None and not cfg.get("resolved") and (budget := cfg.get("own_data_budget")):
        epochs = flags.epochs or min(max(1, round(budget.images / images)), budget.max_epochs)
        interval = math.ceil(epochs / _VALIDATION_COUNT)

    if not epochs:
        overrides["train_cfg"] = {
            "max_iters": loop_config.max_iters * iteration_scale,
            "val_interval": interval * iteration_scale,
        }
        checkpoint_hook["interval"] = checkpoint_hook.get("interval", -1) * iteration_scale
    elif "max_epochs" in loop_config:
        overrides["train_cfg"] = {"max_epochs": epochs, "val_interval": interval}
    else:
        batch_sampler = cfg.train_dataloader.get("batch_sampler")  # which decides for itself what to drop
        interval, drop_last = math.ceil(epochs / max(1, loop_config.max_iters // interval)), not batch_sampler
        overrides["train_cfg"] = {
            "_delete_": True,
            "type": "EpochBasedTrainLoop",
            "max_epochs": epochs,
            "val_interval": interval,
        }
        overrides["train_dataloader.sampler"] = {"_delete_": True, "type": "DefaultSampler", "shuffle": True}
        overrides["train_dataloader.drop_last"] = drop_last
        checkpoint_hook.update(by_epoch=True, interval=1)
    batches = (math.floor if drop_last else math.ceil)(math.ceil(images / get_world_size()) / batch)
    return RunLength(
        epochs, epochs * batches if epochs else loop_config.max_iters * iteration_scale, batches, iteration_scale
    ), overrides


def _rescale_schedulers(cfg: Config, length: RunLength, is_custom_length: bool) -> list[Overrides]:
    """Return every scheduler, rescaled to the run's length and counted in iterations."""
    epochs, total = cfg.train_cfg.get("max_epochs"), length.iterations

    def to_iteration(position: float, scheduler: Overrides) -> int:
        if not epochs or scheduler.get("by_epoch", True):
            return round(position * total / (epochs or cfg.train_cfg.max_iters))
        if resolved_iterations := cfg.get("resolved", {}).get("iterations"):
            return round(position * total / resolved_iterations)
        # A position in iterations, such as the end of a warm-up, in a run that is counted in epochs.
        return round(position * length.iteration_scale * (length.epochs or epochs) / epochs)

    schedulers = cfg.get("param_scheduler") or []
    schedulers = [dict(scheduler) for scheduler in ([schedulers] if isinstance(schedulers, dict) else schedulers)]
    per_epoch_schedulers = [
        scheduler
        for scheduler in schedulers
        if scheduler["type"].startswith(_PER_STEP_SCHEDULERS) and scheduler.get("by_epoch", True) and epochs
    ]
    schedulers = [scheduler for scheduler in schedulers if scheduler not in per_epoch_schedulers]
    for scheduler in per_epoch_schedulers:
        for key in scheduler.keys() & {"begin", "end"}:
            scheduler[key] = round(scheduler[key] * length.epochs / epochs)
    for scheduler in schedulers:
        if scheduler["type"].startswith("Exponential"):
            scheduler["gamma"] **= 1 / length.iteration_scale
        if "periods" in scheduler:
            scheduler["periods"] = [period * length.iteration_scale for period in scheduler["periods"]]
        for key in scheduler.keys() & {"begin", "end", "T_max", "step_size"}:
            scheduler[key] = to_iteration(scheduler[key], scheduler)
        if scheduler["type"] == "CyclicalLR":  # a longer run has more cycles, not longer ones
            unit = length.epoch_length if scheduler.get("by_epoch", True) else length.iteration_scale
            scheduler["hold"] = scheduler.get("hold", 1) * unit
        if "milestones" in scheduler:
            scheduler["milestones"] = [to_iteration(milestone, scheduler) for milestone in scheduler["milestones"]]
        scheduler.pop("convert_to_iter_based", None)
        scheduler.update(by_epoch=False, end=min(scheduler.get("end", total), total))
    if is_custom_length:
        _limit_warm_up(schedulers, math.ceil(_MAX_WARM_UP_FRACTION * total))
    # mmengine's schedulers divide by their length less one.
    schedulers = [scheduler for scheduler in schedulers if scheduler["end"] - scheduler.get("begin", 0) > 1]
    return schedulers + [s for s in per_epoch_schedulers if s.get("end", math.inf) > s.get("begin", 0)]


def _rescale_hook(hook: Overrides, cfg: Config, length: RunLength) -> Overrides:
    """RTMDet's and YOLOX's hooks switch to weaker augmentation for the last epochs."""
    if not (length.epochs and (config_epochs := cfg.train_cfg.get("max_epochs"))):
        return hook
    keys = hook.keys() & {"switch_epoch", "num_last_epochs"}
    return {**hook, **{key: round(hook[key] * length.epochs / config_epochs) for key in keys}}


def _limit_warm_up(schedulers: list[Overrides], max_iterations: int) -> None:
    warm_ups = (s for s in schedulers if s["type"] == "LinearLR" and not s.get("begin") and s.get("end_factor", 1) == 1)
    if (warm_up := next(warm_ups, None)) and warm_up["end"] > max_iterations:
        for scheduler in schedulers:
            if scheduler.get("begin") == warm_up["end"]:
                scheduler["begin"] = max_iterations
                scheduler.pop("T_max", None)  # it then follows from `begin` and `end`
        warm_up["end"] = max_iterations


def _create_ema_hook(decay: Any, interval: int, iterations: int) -> Overrides:
    if not (isinstance(decay, float) and 0 < decay < 1):
        raise UsageError(f"ema_decay must lie between 0 and 1, as 0.9999 does, not {decay}")
    # A decay that is slow beside the run would leave the average close to the first weights.
    momentum = max(1 - decay, min(0.5, _MIN_EMA_TIME_CONSTANTS * interval / iterations))
    return {"type": "EMAHook", "momentum": momentum, "interval": interval, "update_buffers": True}
