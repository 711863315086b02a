"""The dataloader options that depend on the machine."""

import os
from typing import Any

from mmengine.device import get_device

from ..engine.recipes import DATALOADER_KEYS
from .base.config import ConfigAdapter


def compute_dataloader_overrides(config: ConfigAdapter) -> dict[str, Any]:
    """Limit the workers to the available cores, and evaluate one image at a time if batches would be padded."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    core_count //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    max_workers = core_count if get_device() != "cpu" else core_count // 4
    overrides: dict[str, Any] = {}
    for key in filter(config.cfg.get, DATALOADER_KEYS):
        loader, is_evaluation = config.cfg[key], key != "train_dataloader"
        worker_count = loader.get("num_workers", 0)
        if f"{key}.num_workers" not in config.overrides and (is_evaluation or not config.cfg.get("resolved")):
            worker_count = min(worker_count, max_workers)
        overrides[f"{key}.num_workers"] = worker_count
        # Training restarts its workers in each epoch, because they are seeded when they start.
        is_persistent = bool(worker_count and is_evaluation and loader.get("persistent_workers"))
        overrides[f"{key}.persistent_workers"] = is_persistent
        if is_evaluation and config.pads_batches:
            overrides[f"{key}.batch_size"] = 1  # the attention pools over the whole feature map, padding included
        if get_device() == "cuda" and "pin_memory" not in loader:
            overrides[f"{key}.pin_memory"] = True
    return overrides
