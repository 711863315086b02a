"""Loads a config together with its task's adapters, for training and evaluation."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.config import Config

from ..data.description import DataSet, Labels
from ..engine.overrides import apply_overrides
from ..engine.recipes import load_recipe
from ..errors import UsageError
from ..openmmlab.configs import translate_config_errors
from ..weights.migrations import migrate_config
from ..weights.store import StoredModel
from .base.config import ConfigAdapter
from .base.data import DataAdapter
from .base.evaluation import EvaluationAdapter
from .base.inference import InferenceModel
from .base.training import TrainingAdapter
from .dataset_record import read_dataset_record
from .registry import get_adapter_class, list_tasks

_FALLBACK_TASK = "detection"  # MMDetection's models have no key in common by which to recognize them


@dataclass(frozen=True)
class Task:
    """The adapters of one task, which all act on the same config."""

    config: ConfigAdapter
    data: DataAdapter
    training: TrainingAdapter
    evaluation: EvaluationAdapter

    @classmethod
    def create(cls, name: str, cfg: Config, overrides: dict[str, Any] | None = None) -> "Task":
        config = get_adapter_class(name, "config")(cfg, overrides or {})
        return cls(
            config,
            get_adapter_class(name, "data")(config),
            get_adapter_class(name, "training")(config),
            get_adapter_class(name, "evaluation")(config),
        )

    @property
    def cfg(self) -> Config:
        return self.config.cfg

    @property
    def overrides(self) -> dict[str, Any]:
        return self.config.overrides

    def use_dataset(self, dataset: DataSet, annotation_directory: Path) -> None:
        """Make the config load and evaluate `dataset`, through the files of `DataAdapter.write_annotations`."""
        self.data.set_datasets(dataset, annotation_directory)
        self.evaluation.set_evaluators(dataset, annotation_directory)


def load_task(recipe: str | Path, overrides: dict[str, Any] | None = None, own_data: bool = False) -> Task:
    """Load a config file or a shipped recipe, and apply `--cfg-options`. `own_data` is whether `--data` is given."""
    cfg = load_recipe(recipe)
    apply_overrides(cfg, overrides or {}, own_data)
    with translate_config_errors():
        migrate_config(cfg)
    matches = (name for name in list_tasks() if get_adapter_class(name, "config").matches_model(cfg.model))
    return Task.create(next(matches, _FALLBACK_TASK), cfg, overrides)


def load_stored_task(stored: StoredModel) -> Task:
    """Create the evaluation config of a stored model from its `ModelSpec` alone."""
    spec = stored.require_buildable_spec()
    with translate_config_errors():
        return Task.create(spec.task, get_adapter_class(spec.task, "config").create_test_config(stored))


def load_model_from_config(
    config_path: str | Path, stored: StoredModel, size: int | None, device: torch.device
) -> InferenceModel:
    """Build the model of a config that the user has named, with the weights of `stored`."""
    task = load_task(config_path)
    task.config.remove_training()
    with translate_config_errors():
        spec = stored.spec or task.config.create_spec(_find_labels(task, stored))
        task.config.adapt(size or spec.tiling or spec.size, spec.labels, stored.has_masks, stored)
        model = task.config.build_inference_model(spec)
    model.load_weights(stored, device)
    return model


def _find_labels(task: Task, stored: StoredModel) -> Labels:
    """For a checkpoint that has no `ModelSpec`."""
    if record := read_dataset_record(task.cfg):
        return record.labels
    if not (metainfo := stored.meta.get("dataset_meta", {})).get("classes"):
        raise UsageError(f"neither {stored.source} nor the config names the model's classes")
    return task.data.get_labels(SimpleNamespace(metainfo=metainfo))
