"""`compare`: several models on the same images."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmengine.device import get_device
from PIL import Image

from ..benchmark.timing import time_interleaved
from ..data.description import DataSet
from ..data.images import read_image
from ..data.shared_classes import keep_classes
from ..engine.devices import use_device
from ..engine.metrics import DetailedMetric, find_detailed_metric
from ..errors import UsageError, format_list, pluralize
from ..evaluation.comparison import Comparison, compute_scores, rank_images
from ..evaluation.evaluate import load_test_task, read_test_dataset, reserve_outputs, run_test, write_outputs
from ..evaluation.report import create_label_draw_fn, create_prediction_draw_fn
from ..inference.predictor import Predictor
from ..tasks.base.data import DatasetOptions
from ..tasks.loading import Task
from ..weights.store import StoredModel, open_model

logger = logging.getLogger(__name__)

_TIMED_IMAGE_COUNT, _TIMING_ROUNDS = 4, 5


def compare(
    models: Sequence[str | Path],
    data: str | Path,
    *,
    out: str | Path | None = None,
    split: str | None = None,
    configs: Sequence[str | Path] = (),
    device: str | None = None,
    label_source: str | None = None,
    unlabeled_images: str | None = None,
) -> Comparison:
    """Score `models` on the images of `data` that none of them was trained on, and on the classes that all have.

    Args:
        out: a directory for `report.html` and `per_image.csv`.
        split: "val" or "test", instead of the split that `evaluate` chooses.
        configs: a config file for each of `models` whose heads are not those of a shipped recipe, in their order.
    """
    if isinstance(models, str | Path) or len(models) < 2:
        raise UsageError("compare needs two or more models")
    if split not in (None, "val", "test"):
        raise UsageError(f"--split must be val or test, not {split}")
    stored_models = [open_model(model, allow_onnx=True) for model in models]
    model_configs = _assign_configs(stored_models, configs)
    tasks = list(map(load_test_task, stored_models, model_configs))
    if len(task_names := {stored.require_spec().task for stored in stored_models}) > 1:
        raise UsageError(f"the models must have one task, and these are for {' and '.join(sorted(task_names))}")
    options = DatasetOptions(None, label_source, unlabeled_images)
    datasets = [read_test_dataset(*pair, data, options, split) for pair in zip(tasks, stored_models, strict=True)]
    class_names, notes = _restrict_datasets(datasets)
    logger.info("\n".join(notes))

    with use_device(device), contextlib.ExitStack() as stack:
        output_directory = reserve_outputs(stack, out, datasets[0])
        metrics = list(map(_score_model, tasks, stored_models, datasets))
        evaluation = tasks[0].evaluation
        metric_name = next(key for key in evaluation.key_metrics if all(key in m.last_result.metrics for m in metrics))
        predictors = [Predictor(model, device, config=c) for model, c in zip(models, model_configs, strict=True)]
        comparison = Comparison(
            list(map(str, models)),
            metric_name,
            *compute_scores(metrics, metric_name, class_names),
            _measure_milliseconds(predictors, datasets[0]),
            rank_images(metrics, datasets[0]),
            notes,
        )
        if output_directory:
            draw_fns = [create_label_draw_fn(datasets[0]), *map(create_prediction_draw_fn, predictors)]
            page = comparison.render_html(datasets[0].root, evaluation.image_score_name, draw_fns)
            write_outputs(output_directory, page, comparison.encode_table())
    return comparison


def _assign_configs(stored_models: list[StoredModel], configs: Sequence[str | Path]) -> list[str | Path | None]:
    needs_config = [stored.require_spec().needs_config and not stored.onnx_path for stored in stored_models]
    if sum(needs_config) != len(configs):
        sources = [stored.source for stored, is_needed in zip(stored_models, needs_config, strict=True) if is_needed]
        raise UsageError(
            "pass --config RUN/config.py once for each model whose heads only its config can build, in their order. "
            f"Those are: {format_list(sources) or 'none'}."
        )
    remaining = iter(configs)
    return [next(remaining) if is_needed else None for is_needed in needs_config]


def _restrict_datasets(datasets: list[DataSet]) -> tuple[list[str], list[str]]:
    """Keep the images and the classes that all models' `datasets` have. Return those classes, and notes."""
    shared_names = set.intersection(*(set(dataset.labels.names) for dataset in datasets))
    class_names = [name for name in datasets[0].labels.names if name in shared_names]
    if not class_names:
        raise UsageError("the models have no class in common")
    for dataset in datasets:
        keep_classes(dataset, class_names)
        dataset.refuse_problems()
    paths = set.intersection(*({sample.path for sample in dataset.val} for dataset in datasets))
    for dataset in datasets:
        dataset.val = sorted((sample for sample in dataset.val if sample.path in paths), key=lambda sample: sample.path)
    if not any(sample.classes for sample in datasets[0].val):
        raise UsageError(
            f"{datasets[0].root} has no labeled image that is held out from all the models. Pass --split test, or "
            "other images."
        )
    summary = f"All the models are scored on the same {pluralize(len(paths), 'image')}."
    return class_names, [*_merge_notes(datasets), summary]


def _merge_notes(datasets: list[DataSet]) -> list[str]:
    """A note that applies to only some of the models starts with the model's number."""
    shared_notes = [note for note in datasets[0].notes if all(note in dataset.notes for dataset in datasets)]
    return shared_notes + [
        f"Model {number}: {note}"
        for number, dataset in enumerate(datasets, 1)
        for note in dataset.notes
        if note not in shared_notes
    ]


def _score_model(task: Task, stored: StoredModel, dataset: DataSet) -> DetailedMetric:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        runner, _ = run_test(task, stored, dataset, Path(directory))
    metric = find_detailed_metric(runner.test_loop)
    assert metric
    return metric


def _measure_milliseconds(predictors: list[Predictor], dataset: DataSet) -> list[float]:
    """Return each model's median time from a decoded image to its prediction."""
    samples = dataset.val[:: max(1, len(dataset.val) // _TIMED_IMAGE_COUNT)][:_TIMED_IMAGE_COUNT]

    def predict_singly(predictor: Predictor, images: list[Image.Image]) -> None:
        for image in images:
            predictor.predict_batch([image], ["an image"])

    steps = [
        functools.partial(predict_singly, predictor, [read_image(s.path, predictor.spec.pixels) for s in samples])
        for predictor in predictors
    ]
    return (1000 * np.median(time_interleaved(steps, _TIMING_ROUNDS, get_device()), 1) / len(samples)).tolist()
