"""The result of `compare`: paired bootstrap intervals, the images on which models differ, and their presentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.description import DataSet
from ..engine.metrics import DetailedMetric
from ..runtime.csv_files import encode_csv
from .report import DrawFn, Example, Gallery, Table, draw_pictures, format_score, render_page

_RESAMPLE_COUNT = 1000
_EXAMPLE_COUNT = 12


@dataclass
class Score:
    """One model's score, from 0 to 100."""

    value: float
    difference: float
    """`value` minus the first model's."""
    interval: tuple[float, float]
    """The 95% interval of `difference`."""


@dataclass
class Comparison:
    """Each list of scores or times is in the order of `models`."""

    models: list[str]
    metric: str
    overall: list[Score]
    per_class: dict[str, list[Score]]
    """For the classes that all models have, and that are labeled in the images."""
    milliseconds: list[float]
    """The time to predict one decoded image."""
    images: dict[str, list[float]]
    """Each image's scores from 0 to 1, by its path in the data directory. The largest difference is first."""
    notes: list[str]

    def create_tables(self) -> list[Table]:
        numbers = [str(number) for number in range(1, len(self.models) + 1)]
        model_rows = [
            [model, number, format_score(score.value), _format_difference(score) if i else "", f"{milliseconds:.1f}"]
            for i, (model, number, score, milliseconds) in enumerate(
                zip(self.models, numbers, self.overall, self.milliseconds, strict=True)
            )
        ]
        class_rows = [
            [name, *(format_score(score.value) for score in scores), *map(_format_difference, scores[1:])]
            for name, scores in self.per_class.items()
        ]
        model_header = ["model", "number", self.metric, "minus model 1 [95% interval]", "ms per image"]
        class_header = [
            "class",
            *(f"model {n}" for n in numbers),
            *(f"{n} minus 1 [95% interval]" for n in numbers[1:]),
        ]
        return [Table("Models", model_header, model_rows), Table("Results per class", class_header, class_rows)]

    def list_differing_images(self) -> list[str]:
        return [name for name, scores in self.images.items() if _compute_range(scores) > 1e-4][:_EXAMPLE_COUNT]

    def encode_table(self) -> bytes:
        """Return `per_image.csv`."""
        rows: list[list[str | float]] = [
            [name, *(round(value, 4) for value in (_compute_range(scores), *scores))]
            for name, scores in self.images.items()
        ]
        return encode_csv([["file", "difference", *self.models], *rows])

    def render_html(self, data_root: Path, image_score_name: str, draw_fns: Sequence[DrawFn]) -> str:
        """`draw_fns` draw the labels, and then each model's prediction."""
        titles = ["labels", *(f"model {number}" for number in range(1, len(draw_fns)))]
        examples = [
            Example(
                name,
                ", ".join(f"model {number}: {score:.2f}" for number, score in enumerate(self.images[name], 1)),
                draw_pictures(data_root / name, dict(zip(titles, draw_fns, strict=True))),
            )
            for name in self.list_differing_images()
        ]
        gallery = Gallery("Largest differences", f"By the {image_score_name}.", examples)
        return render_page(
            f"{len(self.models)} models on {data_root.name}", self.notes, self.create_tables(), [gallery]
        )


def compute_scores(
    metrics: Sequence[DetailedMetric], metric_name: str, class_names: list[str]
) -> tuple[list[Score], dict[str, list[Score]]]:
    """Return `Comparison.overall` and `per_class`, from metrics whose records are of the same images.

    The images are resampled with replacement, and each resample is scored for every model.
    """
    class_names = [name for name in class_names if metrics[0].last_result.per_class[name]["count"]]
    image_count, scores = len(metrics[0].records), []
    for metric in metrics:
        positions = {name: i for i, name in enumerate(metric.last_result.per_class, 1)}
        columns, scorer = [0, *(positions[name] for name in class_names)], metric.create_scorer(metric_name)
        rng = np.random.default_rng(0)  # the same resamples for each model
        rows = [scorer(np.ones(image_count, int))[columns]]
        for _ in range(_RESAMPLE_COUNT):
            rows.append(
                scorer(np.bincount(rng.integers(image_count, size=image_count), minlength=image_count))[columns]
            )
        scores.append(np.array(rows).T)  # (overall and classes) × (all images and resamples)
    overall, *per_class = ([_create_score(values, rows[0]) for values in rows] for rows in zip(*scores, strict=True))
    return overall, dict(zip(class_names, per_class, strict=True))


def rank_images(metrics: Sequence[DetailedMetric], dataset: DataSet) -> dict[str, list[float]]:
    """Return `Comparison.images`. An image without labels and predictions has a score of 1."""
    images = {
        dataset.get_relative_name(Path(records[0].path)): [1.0 if r.score is None else r.score for r in records]
        for records in zip(*(metric.records for metric in metrics), strict=True)
    }
    return dict(sorted(images.items(), key=lambda item: -_compute_range(item[1])))


def _create_score(values: np.ndarray, first_values: np.ndarray) -> Score:
    """A resample that lacks the class is left out."""
    differences = values - first_values
    low, high = np.nanpercentile(differences[1:], [2.5, 97.5]).tolist()
    return Score(float(values[0]), float(differences[0]), (low, high))


def _compute_range(scores: list[float]) -> float:
    return max(scores) - min(scores)


def _format_difference(score: Score) -> str:
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(score.difference, *score.interval)
