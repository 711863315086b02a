"""The random flips of a run's training pipeline."""

from typing import Any

from ..errors import UsageError
from ..openmmlab.configs import find_by_type
from ..tasks.loading import Task
from ..weights.store import StoredModel

FLIPS_KEY = "flips"
"""Stores the result of `resolve_flips` in a checkpoint's `meta`."""

FLIP_DIRECTIONS = {
    "none": [],
    "horizontal": ["horizontal"],
    "vertical": ["vertical"],
    "both": ["horizontal", "vertical", "diagonal"],
}


def resolve_flips(task: Task, requested: str | None, resumed: StoredModel | None, own_data: bool) -> str | None:
    """Return a key of `FLIP_DIRECTIONS`, or None to keep the config's flips.

    `requested` is --flips, and `own_data` is whether the defaults of --data apply.
    """
    is_overridden = any(
        key.startswith("train_dataloader") and (key.endswith(("flip", ".prob", ".direction")) or "Flip" in str(value))
        for key, value in task.overrides.items()
    )
    if requested and is_overridden:
        raise UsageError("--flips and --cfg-options both specify the flips. Pass only one of them.")
    if requested or is_overridden:
        return requested
    if resumed:
        return resumed.meta[FLIPS_KEY]
    is_configured = any(step.keys() & {"hflip", "vflip"} for step in _find_flip_steps(task))
    return "none" if own_data and task.training.has_user_classes and not is_configured else None


def apply_flips(task: Task, flips: str) -> None:
    """Make the unflipped image and each direction of `flips` equally probable."""
    directions, steps = FLIP_DIRECTIONS[flips], _find_flip_steps(task)
    if directions and not steps:
        raise UsageError(f"--flips {flips} needs a RandomFlip or TimmTransform step in the training pipeline")
    for step in steps:
        if step["type"] == "RandomFlip":
            step.update(prob=len(directions) / (len(directions) + 1), direction=directions or "horizontal")
        else:
            step.update(hflip=0.5 * ("horizontal" in directions), vflip=0.5 * ("vertical" in directions))
    if task.cfg.model.get("uses", 1) > 1:  # a distillation
        task.cfg.model.mirror_reuses = "horizontal" in directions


def _find_flip_steps(task: Task) -> list[dict[str, Any]]:
    """`custom_hooks` may hold the pipeline of the last epochs, as RTMDet's do."""
    steps = find_by_type([task.cfg.train_dataloader, task.cfg.get("custom_hooks")], "RandomFlip", "TimmTransform")
    return [step for step in steps if step["type"] == "RandomFlip" or step.get("is_training")]
