"""`--cfg-options`: overriding single keys of a config.

A dict that configures a constructor is validated by that constructor. Nothing validates a free-form dict such as
`model.test_cfg`, so a key that is new to one is applied with a warning.
"""

import copy
import logging
import re
from typing import Any

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from ..errors import UsageError, format_suggestion

logger = logging.getLogger(__name__)

# The top-level keys that MMEngine, its libraries' tools or this package read. Any other top-level name, such as
# `data_root`, is a variable that was substituted when the config file was loaded.
TOP_LEVEL_KEYS = {
    *("model", "data_preprocessor", "train_cfg", "val_cfg", "test_cfg", "optim_wrapper", "param_scheduler"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "val_evaluator", "test_evaluator", "auto_scale_lr"),
    *("default_hooks", "custom_hooks", "visualizer", "log_processor", "log_level", "env_cfg", "randomness"),
    *("load_from", "resume", "work_dir", "launcher", "compile", "sync_bn", "find_unused_parameters"),
    *("model_wrapper_cfg", "ema_decay", "own_data_budget", "tta_model", "tta_pipeline", "custom_imports"),
    *("activation_checkpointing", "efficient_conv_bn_eval", "default_scope", "experiment_name", "runner_type"),
    "early_stopping_epochs",
}
# Dicts that have no `type`, and whose keys are nevertheless all passed to a constructor.
_CONSTRUCTOR_KWARGS = {
    *("backbone", "teacher", "mixup", "clip_grad", "randomness", "log_processor"),
    *("train_dataloader", "val_dataloader", "test_dataloader"),
}
# MMEngine replaces a default hook's config instead of merging into it, so an override of one key needs the `type`.
_DEFAULT_HOOK_TYPES = {
    "runtime_info": "RuntimeInfoHook",
    "timer": "IterTimerHook",
    "sampler_seed": "DistSamplerSeedHook",
    "logger": "LoggerHook",
    "param_scheduler": "ParamSchedulerHook",
    "checkpoint": "CheckpointHook",
}
_VISUALIZATION_HOOK_TYPES = {"mmdet": "DetVisualizationHook", "mmseg": "SegVisualizationHook"}
_DATASET_KEY = re.compile(r"(\w+_dataloader)(?:\.dataset)+\.(?!dataset\b|pipeline\b)(.+)")
_DATA_SOURCE_KEY = re.compile(
    r"\w+_(dataloader|evaluator)(\.\w+)*\.(dataset\.type|data_root|ann_file|data_prefix|metainfo)\b"
)


def apply_overrides(cfg: Config, options: dict[str, Any], own_data: bool = False) -> None:
    """Merge `options`, whose keys are dotted paths, into `cfg`. `own_data` is whether `--data` is given."""
    for key, value in options.items():
        if (name := key.partition(".")[0]) not in TOP_LEVEL_KEYS:
            raise UsageError(
                f"--cfg-options {key}: nothing reads '{name}' once the config is loaded."
                + format_suggestion(name, TOP_LEVEL_KEYS)
            )
        if own_data and _DATA_SOURCE_KEY.match(key):
            raise UsageError(f"--cfg-options {key} and --data both specify the dataset. Pass only one of them.")
        if name != "default_hooks":  # whose values are all constructor arguments
            _warn_of_new_key(cfg, key)
        _set_key(cfg, key, value)
    _add_default_hook_types(cfg)
    if any(key.startswith("custom_imports") for key in options):
        try:
            import_modules_from_strings(**cfg.custom_imports)
        except (ImportError, TypeError) as error:
            raise UsageError(f"--cfg-options custom_imports: {error}") from error


def apply_data_overrides(cfg: Config, options: dict[str, Any]) -> None:
    """Apply the dataset and evaluator keys of `options` again, after `--data` has replaced those parts of `cfg`.

    Evaluator keys configure MMDetection's or MMSegmentation's metric, which then runs in addition to this package's.
    """
    for evaluator_key in ("val_evaluator", "test_evaluator"):
        overrides = {
            match[2]: value
            for key, value in options.items()
            if (match := re.fullmatch(rf"{evaluator_key}\.(\d+\.)?(.+)", key))
        }
        if not (metric := cfg.get(evaluator_key)):
            continue
        if evaluator := options.get(evaluator_key):
            cfg[evaluator_key] = [metric, *(evaluator if isinstance(evaluator, list) else [evaluator])]
        elif overrides and cfg.get("default_scope") == "mmdet":
            coco_metric = {"type": "CocoMetric", "ann_file": metric["ann_file"], "metric": metric["metric"]}
            is_coco = overrides.get("type", "CocoMetric") == "CocoMetric"
            cfg[evaluator_key] = [metric, coco_metric | overrides if is_coco else overrides]
        elif overrides and cfg.get("default_scope") == "mmseg":  # without a prefix, both metrics would report `mIoU`
            cfg[evaluator_key] = [metric, {"type": "IoUMetric", "prefix": "mmseg"} | overrides]
        else:
            metric.update(overrides)
    for key, value in options.items():
        if (match := _DATASET_KEY.fullmatch(key)) and cfg.get(match[1]):
            is_wrapped = "dataset" in cfg[match[1]].dataset
            _set_key(cfg, key if is_wrapped else f"{match[1]}.dataset.{match[2]}", value)


def _set_key(cfg: Config, key: str, value: Any) -> None:
    """Unlike `Config.merge_from_dict`, this also sets a key below a value of None, and an element of a list."""
    *parent_names, name = key.split(".")
    node: Any = cfg
    try:
        for parent_name in parent_names:
            if isinstance(node, list | tuple):
                node = node[int(parent_name)]
                continue
            if node.get(parent_name) is None:
                node[parent_name] = {}
            node = node[parent_name]
        if isinstance(node, list) and not isinstance(value, dict):
            node[int(name)] = copy.deepcopy(value)
        else:
            cfg.merge_from_dict({key: copy.deepcopy(value)})
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"--cfg-options cannot set {key}: {error}") from error


def _warn_of_new_key(cfg: Config, key: str) -> None:
    parent_name, *names = key.split(".")
    node: Any = cfg.get(parent_name)
    for name in names:
        if isinstance(node, list | tuple) and name.isdecimal() and int(name) < len(node):
            node = node[int(name)]
        elif isinstance(node, dict) and name in node:
            node = node[name]
        else:
            if isinstance(node, dict) and "type" not in node and parent_name not in _CONSTRUCTOR_KWARGS:
                message = "--cfg-options %s: '%s' is a new key in %s, and has no effect unless something reads it.%s"
                logger.warning(message, key, name, parent_name, format_suggestion(name, node))
            return
        parent_name = name


def _add_default_hook_types(cfg: Config) -> None:
    hook_types = dict(_DEFAULT_HOOK_TYPES)
    if (scope := cfg.get("default_scope")) in _VISUALIZATION_HOOK_TYPES:
        hook_types["visualization"] = _VISUALIZATION_HOOK_TYPES[scope]
    for name, hook in (cfg.get("default_hooks") or {}).items():
        if isinstance(hook, dict) and "type" not in hook:
            if name not in hook_types:
                raise UsageError(
                    f"default_hooks.{name} needs a `type`: this model has no default hook of that name."
                    + format_suggestion(name, hook_types)
                )
            hook["type"] = hook_types[name]
