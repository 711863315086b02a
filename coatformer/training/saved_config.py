"""Training from the `config.py` that an earlier run saved."""

from dataclasses import replace
from pathlib import Path

from mmengine.config import Config

from ..engine.runner import LOG, SAVED_CONFIG, list_checkpoints
from ..openmmlab.configs import find_by_type, iter_dicts
from ..tasks.dataset_record import read_dataset_record
from ..tasks.loading import Task
from .options import TrainingOptions
from .run_directory import ANNOTATIONS, DATASET_RECORD


def relocate_saved_config(task: Task) -> None:
    """Point a saved config at the run directory that contains it, which may be a copy or may have moved."""
    cfg, path = task.cfg, Path(task.cfg.filename)
    run_directory = path.parent
    is_run = (run_directory / LOG).exists() or list_checkpoints(run_directory)
    if not (cfg.get("resolved") and path.name == SAVED_CONFIG and is_run):
        return
    if "work_dir" not in task.overrides:
        cfg.work_dir = str(run_directory)
    if get_data_root(cfg) and (run_directory / ANNOTATIONS).is_dir():
        relocate_annotations(cfg, (run_directory / ANNOTATIONS).resolve())


def relocate_annotations(cfg: Config, annotation_directory: Path) -> None:
    previous_directory = Path(cfg.own_data).parent
    cfg.own_data = str(annotation_directory / DATASET_RECORD)
    for config in iter_dicts([cfg[key] for key in cfg]):
        if isinstance(path := config.get("ann_file"), str) and Path(path).parent == previous_directory:
            config["ann_file"] = str(annotation_directory / Path(path).name)


def get_data_root(cfg: Config) -> Path | None:
    """Return the `--data` of the run that saved `cfg`, unless the user has since named another dataset in it."""
    datasets = find_by_type(cfg.get("train_dataloader"), "ListedImages")
    if not isinstance(cfg.get("own_data"), str) or len(datasets) != 1:
        return None
    is_generated = Path(datasets[0]["ann_file"]).parent == Path(cfg.own_data).parent
    return Path(datasets[0]["data_prefix"]["img_path"]) if is_generated else None


def restore_data_flags(cfg: Config, flags: TrainingOptions) -> TrainingOptions:
    """Add the `--data` of a saved config, so that a new run reads the current labels and not the old run's copy."""
    if flags.data is not None or not (data_root := get_data_root(cfg)) or not (record := read_dataset_record(cfg)):
        return flags
    options = (record.split or {}).get("options", {})
    return replace(
        flags,
        data=data_root,
        ignore_index=record.labels.ignore,
        label_source=options.get("label_source"),
        unlabeled_images=options.get("unlabeled_images"),
    )
