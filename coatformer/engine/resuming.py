"""Resuming from a checkpoint at the right position, even if the length, batch size or learning rate has changed."""

import itertools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import InfiniteSampler
from mmengine.runner import IterBasedTrainLoop, set_random_seed
from torch import Tensor, nn

from ..errors import UsageError
from ..weights.checkpoints import read_checkpoint
from ..weights.migrations import migrate_training_checkpoint
from ..weights.store import StoredModel, parse_checkpoint
from .amp import scales_loss

GRADIENTS_KEY = "gradients"


@dataclass
class TrainingCheckpoint:
    """The checkpoint that a run resumes from. It is read once, for both the plan and the runner."""

    path: Path
    model: StoredModel
    """The spec and the metadata, without the weights."""
    content: dict[str, Any]
    """The runner empties it after loading, to release the memory."""

    @classmethod
    def read(cls, path: Path) -> "TrainingCheckpoint":
        content = read_checkpoint(path)
        if not (isinstance(content.get("meta"), dict) and "epoch" in content["meta"]):
            raise UsageError(
                f"{path} has weights but no optimizer state to resume. Pass it as --weights, with another --work-dir."
            )
        migrate_training_checkpoint(content)
        return cls(path, parse_checkpoint({"meta": dict(content["meta"])}, path), content)


def get_schedule_meta(runner: Any) -> dict[str, Any]:
    """Return the entries of a checkpoint's `meta` that `adapt_checkpoint` compares."""
    cfg = runner.cfg
    return {
        "batch": cfg.train_dataloader.batch_size * runner.world_size,
        "schedule": repr([cfg.get("param_scheduler"), cfg.optim_wrapper.optimizer.get("lr")]),
        "optimizer_class": type(runner.optim_wrapper.optimizer).__name__,
    }


def adapt_checkpoint(checkpoint: dict[str, Any], runner: Any) -> None:
    """Change `checkpoint` to what `runner` would have saved after the same number of images."""
    meta, current = checkpoint["meta"], get_schedule_meta(runner)
    if meta["iter"] and isinstance(runner.train_loop, IterBasedTrainLoop) == bool(meta["epoch"]):
        raise UsageError(
            "cannot resume: --epochs must be given both when this recipe starts and when it resumes, or not at all"
        )
    if meta["epoch"]:
        meta["iter"] = meta["epoch"] * len(runner.train_dataloader)
    else:
        meta["iter"] = meta["iter"] * meta.get("batch", current["batch"]) // current["batch"]
    if meta["iter"] > runner.max_iters:
        raise UsageError(
            f"cannot resume: the checkpoint's iteration {meta['iter']} is past the end of this run "
            f"(max_iters={runner.max_iters}). Increase --epochs."
        )
    has_new_learning_rates = _update_hyperparameters(checkpoint, runner)
    if has_new_learning_rates or meta.get("schedule") != current["schedule"]:
        _replay_schedule(checkpoint, runner)


def get_pending_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Return the gradients accumulated since the last optimizer step. An epoch can end between two steps."""
    return {name: parameter.grad.cpu() for name, parameter in model.named_parameters() if parameter.grad is not None}


def restore_gradients(checkpoint: dict[str, Any], runner: Any) -> None:
    """Restore the pending gradients, rescaled unless both runs use a GradScaler."""
    optimizer_state = checkpoint["optimizer"]
    scaler = runner.optim_wrapper.loss_scaler if scales_loss(runner) else None
    saved_scale = optimizer_state.get("loss_scaler", {}).get("scale")
    factor = 1 if scaler and saved_scale else (scaler.get_scale() if scaler else 1) / (saved_scale or 1)
    if not (scaler and saved_scale):
        optimizer_state.pop("loss_scaler", None)
    if checkpoint["meta"].get("batch") == get_schedule_meta(runner)["batch"]:
        for name, gradient in checkpoint.get(GRADIENTS_KEY, {}).items():
            parameter = runner.bare_model.get_parameter(name)
            parameter.grad = gradient.to(parameter.device) * factor


def seed_from_iteration(runner: Any) -> None:
    """Seed from the seed, the rank and the iteration, so that a resumed run repeats an uninterrupted one."""
    set_random_seed(int(np.random.SeedSequence([runner.seed, runner.rank, runner.iter]).generate_state(1)[0]))


def skip_seen_batches(loop: Any) -> None:
    """mmengine's iteration-based loop loads and discards every batch that it has seen. Skip their indices instead."""
    sampler = loop.dataloader.sampler
    if isinstance(loop, IterBasedTrainLoop) and isinstance(sampler, InfiniteSampler):
        sampler.indices = itertools.islice(sampler._indices_of_rank(), loop.iter * loop.dataloader.batch_size, None)
        loop.dataloader_iterator = itertools.chain(itertools.repeat(None, loop.iter), loop.dataloader)


def _update_hyperparameters(checkpoint: dict[str, Any], runner: Any) -> bool:
    """Replace the saved numeric hyperparameters with the config's. Return whether a base learning rate differs.

    Loading an optimizer's state would otherwise restore the old values. Those that a scheduler controls are kept.
    """
    optimizer, saved_groups = runner.optim_wrapper.optimizer, checkpoint["optimizer"]["param_groups"]
    group_sizes, saved_group_sizes = (
        [len(group["params"]) for group in groups] for groups in (optimizer.param_groups, saved_groups)
    )
    optimizer_class = type(optimizer).__name__
    if (
        group_sizes != saved_group_sizes
        or checkpoint["meta"].get("optimizer_class", optimizer_class) != optimizer_class
    ):
        raise UsageError(
            "cannot resume: the optimizer or its parameter groups differ from the checkpoint's. Restore optim_wrapper "
            "and frozen_stages, or start anew from the checkpoint with --weights and --work-dir."
        )
    has_new_learning_rates = False
    for saved_group, group in zip(saved_groups, optimizer.param_groups, strict=True):
        has_new_learning_rates |= saved_group.get("initial_lr", saved_group["lr"]) != group.get(
            "initial_lr", group["lr"]
        )
        for key, value in group.items():
            scheduler_key = "momentum" if key == "betas" else key  # mmengine schedules Adam's first beta as momentum
            is_scheduled = key == "lr" or key.startswith("initial_") or f"initial_{scheduler_key}" in group
            if type(value) in (int, float, tuple) and not is_scheduled:
                saved_group[key] = value
    return has_new_learning_rates


def _replay_schedule(checkpoint: dict[str, Any], runner: Any) -> None:
    """Step the runner's schedulers to the checkpoint's iteration, and store the resulting learning rates in it."""
    checkpoint.pop("param_schedulers", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for step in range(checkpoint["meta"]["iter"]):
            for scheduler in runner.param_schedulers:
                if not scheduler.by_epoch or step < checkpoint["meta"]["epoch"]:
                    scheduler.step()
    optimizer_state = checkpoint["optimizer"]
    saved_groups = list(optimizer_state["param_groups"])
    if "base_param_settings" in optimizer_state:
        saved_groups.append(optimizer_state["base_param_settings"])
    for saved_group, group in zip(saved_groups, runner.optim_wrapper.param_groups, strict=False):
        saved_group.update({key: group[key] for key in ("lr", "initial_lr") if key in group})
