"""`tools/ablate.py`: variants of a recipe over several seeds, all from random weights."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from mmengine.config import DictAction
from mmengine.registry import OPTIMIZERS, PARAM_SCHEDULERS

from ..data.listing import list_files
from ..engine.devices import use_device
from ..engine.overrides import TOP_LEVEL_KEYS
from ..engine.processes import init_distributed, run_on_main_process
from ..errors import UsageError, format_list
from ..evaluation.evaluate import METRICS
from ..openmmlab.configs import iter_dicts, translate_config_errors
from ..runtime.atomic import write_json, write_text
from ..tasks.loading import load_task
from ..training.options import TrainingOptions
from ..training.run import train
from ..training.run_directory import is_finished, validate_outside_data_root
from ..weights.network import create_network, get_network_kwargs
from .table import format_results_table

logger = logging.getLogger(__name__)

BASELINE, TABLE_FILE, _SETTINGS_FILE = "baseline", "table.md", "study.json"
DEFAULT_SEEDS = (0, 1, 2)


def run_ablation(
    recipe: str | Path,
    variants: Sequence[str],
    seeds: Sequence[int] = DEFAULT_SEEDS,
    work_dir: str | Path | None = None,
    **options: Any,
) -> str:
    """Train the recipe and each variant with every seed, and return the table, which is also saved in `work_dir`.

    A variant is KEY=VALUE pairs, joined by commas. A key is a keyword argument of the backbone or a config key.
    Finished runs are kept, and interrupted ones resume. `options` are those of `train`, for every run.
    """
    study_dir = Path(work_dir or Path("work_dirs", f"ablate_{Path(recipe).stem}"))
    common_overrides = options.pop("cfg_options", None) or {}
    variant_overrides: dict[str, dict[str, Any]] = {BASELINE: {}}
    variant_overrides |= {variant: _parse_variant(variant) for variant in variants if variant.strip()[:1] not in "#"}
    for name, overrides in variant_overrides.items():
        _validate_variant(recipe, name, common_overrides | overrides)
    seeds = list(dict.fromkeys(seeds))
    for seed in seeds:
        TrainingOptions(seed=seed, **options)
    validate_outside_data_root(study_dir, options.get("data"))
    task = load_task(recipe)
    study_settings = {"recipe": _compute_hash(task.cfg.to_dict()), "cfg_options": common_overrides, **options}
    with use_device(options.get("device")):
        init_distributed(task.cfg, None)
    run_on_main_process(lambda: _save_study_settings(study_dir, study_settings))

    runs = {name: [study_dir / quote(name, safe="=,") / f"seed_{seed}" for seed in seeds] for name in variant_overrides}
    for seed_index, seed in enumerate(seeds):  # seed by seed, so that a partial study covers every variant
        for name, overrides in variant_overrides.items():
            if not is_finished(runs[name][seed_index]):
                logger.info("\n%s, seed %d", name, seed)
                run_options = {"weights": "none", "resume": True, "seed": seed, "work_dir": runs[name][seed_index]}
                train(recipe, cfg_options=common_overrides | overrides, **options, **run_options)
    table = run_on_main_process(lambda: format_results_table(runs, task.evaluation.key_metrics))
    run_on_main_process(lambda: write_text(study_dir / TABLE_FILE, table))
    logger.info("\nThis table is in %s.\n", study_dir / TABLE_FILE)
    return table


def _parse_variant(variant: str) -> dict[str, Any]:
    overrides = {}
    for pair in re.split(r"[,\s]+(?=[\w.]+=)", variant.strip()):
        key, separator, value = pair.partition("=")
        if not separator:
            raise UsageError(f"a variant is KEY=VALUE pairs, joined by commas, such as encoder=none. {variant} is not.")
        key = key if key.partition(".")[0] in TOP_LEVEL_KEYS else f"model.backbone.{key}"
        overrides[key] = DictAction._parse_iterable(value)
    return overrides


def _validate_variant(recipe: str | Path, name: str, overrides: dict[str, Any]) -> None:
    """Build the variant's parts before any training, so that an invalid one fails at once."""
    try:
        cfg = load_task(recipe, overrides).cfg
        with torch.device("meta"):
            create_network(cfg.model.backbone.get("model_name", ""), **get_network_kwargs(cfg.model.backbone))
        with translate_config_errors():
            OPTIMIZERS.build(dict(cfg.optim_wrapper.optimizer, params=[torch.nn.Parameter(torch.zeros(1))]))
        for scheduler in iter_dicts(cfg.get("param_scheduler")):
            if "type" in scheduler and PARAM_SCHEDULERS.get(scheduler["type"]) is None:
                raise UsageError(f"there is no scheduler {scheduler['type']}")
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from error


def _save_study_settings(study_dir: Path, settings: dict[str, Any]) -> None:
    """Save `settings` in `study_dir`. Raise if it holds runs with different settings, which would not be comparable."""
    settings = {key: value for key, value in settings.items() if value not in (None, {}) and value is not False}
    if "data" in settings:
        root = Path(settings["data"])
        settings["data"] = _compute_hash(
            [(path.relative_to(root).as_posix(), path.stat().st_size) for path in list_files(root)]
        )
    settings = json.loads(json.dumps(settings, default=str))
    if any(study_dir.glob("*/seed_*/*.pth")) or any(study_dir.glob(f"*/seed_*/{METRICS}")):
        stored_settings = json.loads((study_dir / _SETTINGS_FILE).read_bytes())
        if changed_keys := sorted(
            key for key in stored_settings | settings if stored_settings.get(key) != settings.get(key)
        ):
            raise UsageError(
                f"{study_dir} holds a study with another {format_list(changed_keys)}. Pass another --work-dir."
            )
    write_json(study_dir / _SETTINGS_FILE, settings)


def _compute_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
