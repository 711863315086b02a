"""The input size in a config's pipelines."""

from typing import Any

from mmengine.config import Config

from ..engine.recipes import DATALOADER_KEYS
from ..errors import UsageError
from ..openmmlab.configs import find_by_type, iter_dicts

RESIZE_TYPES = ("Resize", "ResizeForTiles")
_SIZE_KEYS = ("input_size", "scale", "scales", "img_scale", "crop_size", "size")


def get_input_size(cfg: Config) -> int | None:
    """Return the validation pipeline's crop size, or a detector's short side."""
    for step in find_by_type(cfg.get("val_dataloader") or cfg.get("test_dataloader"), "TimmTransform", *RESIZE_TYPES):
        size = step.get("input_size") or step.get("scale")
        return size if isinstance(size, int | None) else min(size[-2:])
    return None


def scale_pipelines(cfg: Config, size: int) -> None:
    """Scale every length in the pipelines, so that `get_input_size` returns `size`."""
    current_size = get_input_size(cfg)
    if current_size is None:
        raise UsageError("--size needs a recipe whose validation pipeline has a Resize step")

    def scale_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(scale_value, value))
        return round(value * size / current_size) if isinstance(value, int) else value

    roots = [*map(cfg.get, (*DATALOADER_KEYS, "custom_hooks")), *map(cfg.model.get, ("data_preprocessor", "teacher"))]
    # A dict may be shared between dataloaders, and must be scaled once.
    steps = {id(step): step for step in iter_dicts(roots) if "type" in step or "model_name" in step}
    for step in steps.values():
        keys = ("input_size",) if step.get("type") == "TimmTransform" else _SIZE_KEYS  # timm's `scale` is a fraction
        step.update({key: scale_value(step[key]) for key in keys if key in step})
