"""The files of `test --out`, which rank the images by their probable label errors."""

from collections.abc import Sequence
from pathlib import Path

from ..data.description import DataSet
from ..engine.metrics import EvaluationResult, ImageRecord, LabelError
from ..runtime.csv_files import encode_csv
from .report import DrawFn, Example, Gallery, create_label_draw_fn, draw_pictures, render_result

_EXAMPLE_COUNT = 24


class LabelReport:
    def __init__(self, dataset: DataSet, records: Sequence[ImageRecord]) -> None:
        self.dataset, self.records = dataset, sorted(records, key=lambda record: -record.label_error.score)

    def encode_table(self) -> bytes:
        """Return `per_image.csv`."""
        box_columns = ["x", "y", "width", "height"] if self.dataset.task == "detection" else []
        rows: list[list[str | float | None]] = [
            ["file", "rank", "error_score", "error", "label", "prediction", *box_columns, "score"]
        ]
        for rank, record in enumerate(self.records, 1):
            error, score = record.label_error, record.score and round(record.score, 4)
            box = [round(value, 1) for value in error.box] if error.box else [None] * len(box_columns)
            name = self.dataset.get_relative_name(Path(record.path))
            rows.append([name, rank, round(error.score, 4), error.kind, *self._get_class_names(error), *box, score])
        return encode_csv(rows)

    def render_html(self, title: str, result: EvaluationResult, draw_prediction: DrawFn) -> str:
        draw_fns = {"labels": create_label_draw_fn(self.dataset), "prediction": draw_prediction}
        sizes, examples = {sample.path: sample.size for sample in self.dataset.val}, []
        for rank, record in enumerate(self.records[:_EXAMPLE_COUNT], 1):
            path, error = Path(record.path), record.label_error
            if error.kind:
                name = f"{rank}. {self.dataset.get_relative_name(path)}"
                box = error.box and [100 * value / side for value, side in zip(error.box, sizes[path] * 2, strict=True)]
                examples.append(Example(name, self._describe_error(error), draw_pictures(path, draw_fns), box))
        description = "The most probable first. The model may be what is wrong. per_image.csv ranks all the images."
        return render_result(title, result.notes, result, [Gallery("Probable label errors", description, examples)])

    def _get_class_names(self, error: LabelError) -> list[str | None]:
        return [None if i is None else self.dataset.labels.names[i] for i in (error.label, error.predicted)]

    def _describe_error(self, error: LabelError) -> str:
        pairs = zip(("labeled", "predicted"), self._get_class_names(error), strict=True)
        return f"{error.kind} ({error.score:.2f}): {', '.join(f'{verb} {name}' for verb, name in pairs if name)}"
