"""Chooses the augmentation level of a run. `ConfigAdapter.set_augmentation` applies it."""

from ..errors import UsageError
from ..tasks.loading import Task
from ..weights.store import StoredModel

AUGMENT_KEY = "augment"
"""Stores the result of `resolve_augmentation` in a checkpoint's `meta`."""

AUGMENT_LEVELS = ("none", "light", "strong")


def resolve_augmentation(task: Task, requested: str | None, resumed: StoredModel | None) -> str | None:
    """Return one of `AUGMENT_LEVELS`, or None to keep the config's pipeline. `requested` is --augment."""
    is_overridden = any(key.startswith("train_dataloader") and ".pipeline" in key for key in task.overrides)
    if requested and is_overridden:
        raise UsageError("--augment and --cfg-options both change the training pipeline. Pass only one of them.")
    if requested or is_overridden or not resumed:
        return requested
    return resumed.meta.get(AUGMENT_KEY)
