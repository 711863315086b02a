"""Our n recipes in `peers.py`: `api.train`, with a sampler and a hook that make it follow a `Budget`."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import DefaultSampler
from mmengine.hooks import Hook
from mmengine.registry import DATA_SAMPLERS, HOOKS
from peers_budget import Budget
from peers_scoring import IGNORE_INDEX, Detect, Segment, create_coco_boxes, read_class_indices
from PIL import Image

from coatformer import api
from coatformer.data.description import DataSet

VALIDATION_IMAGE_COUNT = 4  # a run requires a validation split, but no result of its validation is used


def write_dataset(dataset: DataSet, directory: Path) -> None:
    """Write the labels that the baselines get: boxes without masks, or maps of class indices."""
    for split, samples in {"train": dataset.train, "val": dataset.val[:VALIDATION_IMAGE_COUNT]}.items():
        (directory / split / "images").mkdir(parents=True)
        for sample in samples:
            shutil.copy(sample.path, directory / split / "images")
            if sample.mask:
                (directory / split / "masks").mkdir(exist_ok=True)
                Image.fromarray(read_class_indices(sample, dataset)).save(
                    directory / split / "masks" / sample.mask.name
                )
        if dataset.task == "detection":
            annotations = create_coco_boxes(samples, dataset.labels.names)
            (directory / split / "annotations.json").write_text(json.dumps(annotations))


def train_recipe(
    recipe: str, dataset: DataSet, budget: Budget, directory: Path, cfg_options: dict[str, Any], **options: Any
) -> Path:
    """Train for one epoch that lasts as long as `budget`, and return the run's directory."""

    @DATA_SAMPLERS.register_module(force=True)
    class BudgetSampler(DefaultSampler):
        def __iter__(self) -> Iterator[int]:
            return budget.sample_indices(len(self.dataset))

    @HOOKS.register_module(force=True)
    class BudgetHook(Hook):
        def before_train_iter(self, runner: Any, **_: Any) -> None:
            budget.set_learning_rate(runner.optim_wrapper.optimizer)

    write_dataset(dataset, directory / "data")
    budget_options = {
        "train_dataloader.sampler.type": "BudgetSampler",
        "train_dataloader.num_workers": 0,
        "custom_hooks": [{"type": "BudgetHook"}],
        "param_scheduler": [],
    }
    options |= {"data": directory / "data", "work_dir": directory / "run", "epochs": 1, "device": "cpu", "amp": False}
    return api.train(recipe, cfg_options=budget_options | cfg_options, **options).folder


def train_detector(dataset: DataSet, budget: Budget, directory: Path, cfg_options: dict[str, Any]) -> Detect:
    run_directory = train_recipe("mask_rcnn_coatformer_n", dataset, budget, directory, cfg_options)
    predictor = api.Predictor(run_directory, "cpu", threshold=0)
    class_indices = np.array([dataset.labels.names.index(name) for name in predictor.spec.labels.names])

    def detect(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        prediction = predictor(path)
        return prediction.boxes, prediction.scores, class_indices[prediction.labels]

    return detect


def train_segmenter(dataset: DataSet, budget: Budget, directory: Path, cfg_options: dict[str, Any]) -> Segment:
    ignore_index = None if dataset.labels.ignore is None else IGNORE_INDEX
    recipe = "upernet_coatformer_n"
    run_directory = train_recipe(recipe, dataset, budget, directory, cfg_options, ignore_index=ignore_index)
    # For two classes, 0.5 is the argmax, and replaces the threshold that validation chose.
    predictor = api.Predictor(run_directory, "cpu", threshold=0.5 if len(dataset.labels.names) == 2 else None)
    return lambda path: predictor(path).classes
