"""The result of every task's metric: values from 0 to 100, with the detail that a report needs."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from mmengine.evaluator import BaseMetric

from ..weights.card import CLASS_METRIC_PREFIXES
from ..weights.spec import ModelSpec

MISSING, WRONG_CLASS, MISPLACED = "missing", "wrong class", "misplaced"

Scorer = Callable[[np.ndarray], np.ndarray]
"""Maps the number of times that each image counts to a metric, followed by its value for each class or else NaN."""


class LabelError(NamedTuple):
    """A disagreement between an image's labels and the model. `label` and `predicted` are class indices."""

    score: float = 0
    """From 0 to 1. It ranks the images, and is not a calibrated probability."""
    kind: str = ""
    """Empty if there is no disagreement."""
    label: int | None = None
    predicted: int | None = None
    box: Sequence[float] | None = None
    """x, y, width and height, in the image's pixels."""


@dataclass(slots=True)
class ImageRecord:
    """One image's part of an `EvaluationResult`."""

    path: str
    confusion: Counter[tuple[int, int]]
    score: float | None
    """From 0 to 1, or None if the image has nothing to score."""
    label_error: LabelError = field(default_factory=LabelError)
    """The most probable one."""


@dataclass
class EvaluationResult:
    metrics: dict[str, float]
    """The content of `metrics.json`."""
    per_class: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """For each class its `count` (images, objects or pixels) and its scores, which are None if it never occurs."""
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How often each (true class, predicted class) occurs. For a detector, one past the last class is no object."""
    images: list[tuple[float, str]] = field(default_factory=list)
    """Each image's score, from 0 to 1, and its path. Best first."""
    thresholds: list[float] | None = None
    """Each class's confidence threshold: the one that gives the best score, or the one that a stored model has."""
    curve: list[tuple[float, float, float]] = field(default_factory=list)
    """Confidence, and the precision and the recall of the predictions that reach it."""
    notes: list[str] = field(default_factory=list)
    """Which images were scored."""

    @property
    def never_predicted(self) -> list[str]:
        """The classes that occur in the labels but in no prediction."""
        predicted = {label for (_, label), count in self.confusion.items() if count}
        return [name for i, (name, row) in enumerate(self.per_class.items()) if row["count"] and i not in predicted]


class DetailedMetric(BaseMetric):
    """A metric that keeps its latest `EvaluationResult` and the `records` behind it, in the first process."""

    default_prefix = ""
    last_result: EvaluationResult
    records: Sequence[ImageRecord] = ()
    """Set by `compute_result`, in the order of the dataset."""
    spec: ModelSpec | None = None
    """That of the stored model which is tested. It is None in training."""

    def __init__(self, **kwargs: Any) -> None:
        # "gpu" gathers through the process group, whatever its device. "cpu" would write into the working directory.
        super().__init__(**{"collect_device": "gpu"} | kwargs)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        self.last_result = self.compute_result(results, list(self.dataset_meta["classes"]))
        for record in self.records:
            self.last_result.confusion.update(record.confusion)
        images = [(record.score, record.path) for record in self.records if record.score is not None]
        self.last_result.images = sorted(images, key=lambda image: -image[0])
        return select_overall_metrics(self.last_result.metrics)

    def compute_result(self, results: list[Any], class_names: list[str]) -> EvaluationResult:
        """Set `records`, and return the result without its `confusion` and `images`, which follow from them."""
        raise NotImplementedError

    def create_scorer(self, metric_name: str) -> Scorer:
        """Return the function that computes one of the task's `key_metrics` on a resample of `records`."""
        raise NotImplementedError


class ClassCounts:
    """The confusion matrices of all images, in a form that is quick to sum with weights."""

    def __init__(self, records: Sequence[ImageRecord], class_count: int) -> None:
        cells = [(i, *pair, count) for i, record in enumerate(records) for pair, count in record.confusion.items()]
        self.image_indices, self.labels, self.predictions, self.counts = np.array(cells, np.int64).reshape(-1, 4).T
        self.class_count = class_count

    def sum_counts(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return how often each class is predicted correctly, is labeled, and is predicted."""
        counts = self.counts if weights is None else self.counts * weights[self.image_indices]
        return (
            np.bincount(self.labels, counts * (self.labels == self.predictions), self.class_count),
            np.bincount(self.labels, counts, self.class_count),
            np.bincount(self.predictions, counts, self.class_count),
        )


def to_percent(numerator: Any, denominator: Any) -> np.ndarray:
    """The result is NaN where `denominator` is 0."""
    return 100 * numerator / np.where(denominator, denominator, np.nan)


def prepend_mean(class_scores: np.ndarray) -> np.ndarray:
    """The mean is over the scores that are not NaN, and is 0 if there are none."""
    return np.append(np.nansum(class_scores) / max(1, np.isfinite(class_scores).sum()), class_scores)


def to_optional(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def create_class_rows(
    class_names: list[str], counts: np.ndarray, columns: dict[str, np.ndarray]
) -> dict[str, dict[str, float | None]]:
    """Return `EvaluationResult.per_class`."""
    return {
        name: {"count": int(counts[i])} | {column: to_optional(values[i]) for column, values in columns.items()}
        for i, name in enumerate(class_names)
    }


def compute_confidence_curve(
    confidences: np.ndarray, is_correct: np.ndarray, object_count: int
) -> list[tuple[float, float, float]]:
    levels = [(level / 50, is_correct[confidences >= level / 50]) for level in range(50)]
    return [
        (level, float(hits.mean()), float(hits.sum() / max(1, object_count))) for level, hits in levels if len(hits)
    ]


def find_detailed_metric(loop: Any) -> DetailedMetric | None:
    """Another library's metric has no detail."""
    metrics = loop.evaluator.metrics if loop else []
    return next((metric for metric in metrics if isinstance(metric, DetailedMetric)), None)


def get_loop_result(loop: Any, metrics: dict[str, float]) -> EvaluationResult:
    """Return the result of a finished validation or test loop."""
    return getattr(find_detailed_metric(loop), "last_result", EvaluationResult(metrics))


def select_overall_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Leave out the metrics of single classes."""
    return {name: value for name, value in metrics.items() if not name.startswith(CLASS_METRIC_PREFIXES)}


def select_main_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the few that a progress line and the curves have room for."""
    overall = select_overall_metrics(metrics)
    return {name: value for name, value in overall.items() if not re.search("_(mAP_(75|[sml])|AR)$", name)}


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.1f}" for name, value in select_main_metrics(metrics).items())
