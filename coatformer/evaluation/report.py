"""The `report.html` of a run, `test` or `compare`: one file of bounded size, with no script and nothing to fetch."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from ..data.description import DataSet
from ..data.images import read_image
from ..engine.metrics import EvaluationResult, select_overall_metrics
from ..inference.predictor import Predictor
from ..visualization.drawing import draw_sample

REPORT, PER_IMAGE = "report.html", "per_image.csv"

_MAX_MATRIX_CLASSES = 24
_MAX_TABLE_ROWS = 1000
_PICTURE_SIZE = (520, 520)
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)

DrawFn = Callable[[Path], Image.Image]


class Table(NamedTuple):
    """Only the first column may have a user's text."""

    heading: str
    header: list[str]
    rows: list[list[str]]


class Example(NamedTuple):
    name: str
    caption: str
    pictures: dict[str, str]
    """The data URI of each title."""
    box: Sequence[float] | None = None
    """The region to highlight in the first picture, as x, y, width and height in percent of the image."""


class Gallery(NamedTuple):
    heading: str
    description: str
    examples: list[Example]


def render_page(title: str, notes: list[str], tables: list[Table], galleries: list[Gallery], **sections: Any) -> str:
    return _TEMPLATES.get_template(REPORT).render(
        title=title, notes=notes, tables=tables, galleries=galleries, max_table_rows=_MAX_TABLE_ROWS, **sections
    )


def render_result(
    title: str, notes: list[str], result: EvaluationResult, galleries: list[Gallery], **sections: Any
) -> str:
    """Render a page with the metrics, the results per class and the confusion matrix of one model."""
    return render_page(
        title,
        notes,
        [create_class_table(result)],
        galleries,
        metrics=select_overall_metrics(result.metrics),
        confidence_curve=result.curve,
        matrix=_create_confusion_table(result.confusion, [*result.per_class, "no object"]),
        **sections,
    )


def create_class_table(result: EvaluationResult) -> Table:
    """Classes that do not occur are left out."""
    rows = []
    for i, (name, scores) in enumerate(result.per_class.items()):
        if any(scores.values()):
            cells = [f"{value:,}" if column == "count" else format_score(value) for column, value in scores.items()]
            rows.append([name, *cells, *([f"{result.thresholds[i]:.2f}"] if result.thresholds else [])])
    header = ["class", *next(iter(result.per_class.values()), ()), *(["threshold"] if result.thresholds else [])]
    return Table("Results per class", header, rows)


def format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def create_label_draw_fn(dataset: DataSet) -> DrawFn:
    samples = {sample.path: sample for sample in dataset.val}
    return lambda path: draw_sample(samples[path], dataset.labels, dataset.pixels)


def create_prediction_draw_fn(predictor: Predictor) -> DrawFn:
    def draw_prediction(path: Path) -> Image.Image:
        image = read_image(path, predictor.spec.pixels)
        return predictor.draw(image, predictor(image))

    return draw_prediction


def draw_pictures(path: Path, draw_fns: Mapping[str, DrawFn]) -> dict[str, str]:
    """Return `Example.pictures`."""
    return {title: _to_data_uri(draw(path)) for title, draw in draw_fns.items()}


def _to_data_uri(image: Image.Image) -> str:
    image.thumbnail(_PICTURE_SIZE)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _create_confusion_table(confusion: Counter[tuple[int, int]], names: list[str]) -> dict[str, Any] | None:
    """Each row is normalized by its true class. Of many classes, only those with the most errors are shown."""
    if not confusion:
        return None
    totals: Counter[int] = Counter()
    error_counts: Counter[int] = Counter()
    for (ground_truth, predicted), count in confusion.items():
        totals[ground_truth] += count
        for label in (ground_truth, predicted):
            error_counts[label] += count * (ground_truth != predicted)
    labels = sorted(label for label, _ in error_counts.most_common(_MAX_MATRIX_CLASSES))
    rows = [(names[a], [(confusion[a, b], confusion[a, b] / max(1, totals[a])) for b in labels]) for a in labels]
    return {"rows": rows, "complete": len(labels) == len(error_counts)}
