"""`predict`: a model over files, directories and videos."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from PIL import Image

from ..data.images import read_image
from ..data.video_files import is_video
from ..errors import translate_import_errors
from ..runtime.atomic import name_write_errors
from ..runtime.csv_files import encode_csv
from ..tasks.base.outputs import OutputAdapter
from ..tasks.prediction import Prediction
from ..tasks.registry import get_adapter_class
from ..weights.spec import ModelSpec
from .inputs import InputPaths, read_input_image
from .output_directory import OutputDirectory
from .predictor import Predictor
from .summary import PREDICTIONS, TABLE, PredictionSummary, show_progress
from .thresholds import Thresholds

PredictBatch = Callable[[Sequence[Image.Image], Sequence[Path]], list[Prediction]]

_MAX_BATCH_PIXELS = 4 * 10**6  # a batch is complete once its decoded images exceed this


@translate_import_errors()
def predict(
    model: str | Path,
    images: InputPaths,
    out: str | Path,
    *,
    format: str | None = None,
    threshold: Thresholds | None = None,
    size: int | None = None,
    device: str | None = None,
    pictures: bool = True,
    config: str | Path | None = None,
) -> PredictionSummary:
    """Predict `images`, which are images, directories of images and videos, and write the results under `out`.

    With `format="csv"` they include a table. With a label format, `out` is a data set instead.
    """
    directory, predictor = OutputDirectory(images, out), Predictor(model, device, threshold, size=size, config=config)
    predictor.spec.require_head(model)
    if format not in (None, "csv"):
        from .prelabeling import write_data_set  # it imports OpenCV and SciPy

        return write_data_set(directory, predictor, str(format))
    writer = PredictionWriter(
        directory, predictor.spec, predictor.predict_batch, predictor.model.max_batch_size, pictures, format == "csv"
    )
    return writer.write_predictions()


class _PendingImage(NamedTuple):
    path: Path
    image_id: int
    image: Image.Image


class PredictionWriter:
    """Predicts the inputs of `directory`. Records are written as they are produced, and only table rows are kept."""

    _file: TextIO

    def __init__(
        self,
        directory: OutputDirectory,
        spec: ModelSpec,
        predict_batch: PredictBatch,
        batch_size: int,
        visualize: bool = True,
        with_table: bool = False,
    ) -> None:
        self.directory, self.spec, self.predict_batch = directory, spec, predict_batch
        self.batch_size, self.visualize, self.with_table = batch_size, visualize, with_table
        self.outputs: OutputAdapter = get_adapter_class(spec.task, "outputs")(spec)
        self.summary = PredictionSummary(directory.path.resolve())
        self._videos = set(filter(is_video, directory.input_names))
        if self._videos:
            import_module("..data.video", __package__)  # reports a missing PyAV before any work is done
        self._image_ids, self._separator = itertools.count(1), "\n"
        self._batch: list[_PendingImage] = []
        self._position_columns = ["frame", "time"] if self._videos else []
        self._rows: list[list[Any]] = [["file", *self._position_columns, *self.outputs.get_table_columns()]]

    def write_predictions(self) -> PredictionSummary:
        output_names = [name for path in self.directory.input_names for name in self._list_outputs(path)]
        with (
            self.directory.reserve_outputs([*output_names, PREDICTIONS, *([TABLE] if self.with_table else [])]),
            name_write_errors(self.directory.path / PREDICTIONS),
            self.directory.write_file(PREDICTIONS) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as self._file,
        ):
            self._file.write("[")
            for path in show_progress(self.directory.input_names):
                with self.summary.skip_unreadable():
                    if path in self._videos:
                        self._flush_batch()
                        self._write_video(path)
                    else:
                        self._add_image(path)
            self._flush_batch()
            self._file.write("\n]\n")
            if self.with_table:
                with name_write_errors(self.directory.path / TABLE), self.directory.write_file(TABLE) as table_path:
                    table_path.write_bytes(encode_csv(self._rows))
        return self.summary

    def _get_visualization_name(self, path: Path) -> str:
        name = self.directory.input_names[path]
        return f"pictures/{name.removesuffix('.mp4')}.mp4" if path in self._videos else f"pictures/{name}.jpg"

    def _list_outputs(self, path: Path) -> list[str]:
        """A video has a directory of label images, with one for each frame."""
        name, patterns = self.directory.input_names[path], self.outputs.label_image_patterns
        if path in self._videos:
            label_names = [f"{pattern.partition('{}')[0]}{name}/" for pattern in patterns]
        else:
            label_names = [pattern.format(name) for pattern in patterns]
        return [*label_names, self._get_visualization_name(path)]

    def _add_image(self, path: Path) -> None:
        self._batch.append(_PendingImage(path, next(self._image_ids), read_input_image(path, self.spec.pixels)))
        pixel_count = sum(math.prod(pending.image.size) for pending in self._batch)
        if len(self._batch) == self.batch_size or pixel_count > _MAX_BATCH_PIXELS:
            self._flush_batch()

    def _flush_batch(self) -> None:
        batch, self._batch = self._batch, []
        if not batch:
            return
        predictions = self.predict_batch([pending.image for pending in batch], [pending.path for pending in batch])
        for (path, image_id, image), prediction in zip(batch, predictions, strict=True):
            self._write_prediction(path, self.directory.input_names[path], prediction, image_id)
            if self.visualize:
                name, visualization = (
                    self._get_visualization_name(path),
                    self.outputs.draw_prediction(image, prediction),
                )
                self.summary.pictures.append(self.directory.save_image(name, visualization, quality=90))

    def _write_video(self, path: Path) -> None:
        from ..data.video import VideoWriter, read_frames  # only videos need PyAV

        input_name, output_name = self.directory.input_names[path], self._get_visualization_name(path)
        with contextlib.ExitStack() as stack:
            if self.visualize:
                writer = stack.enter_context(VideoWriter(stack.enter_context(self.directory.write_file(output_name))))
            for index, frame in enumerate(show_progress(read_frames(path))):
                (prediction,) = self.predict_batch([frame.image], [path])
                position = {"frame": index, "time": round(frame.time, 6)}
                self._write_prediction(path, f"{input_name}/{index:06d}", prediction, next(self._image_ids), **position)
                if self.visualize:
                    writer.write_frame(replace(frame, image=self.outputs.draw_prediction(frame.image, prediction)))
        if self.visualize:
            self.summary.pictures.append(self.directory.path / output_name)

    def _write_prediction(self, path: Path, name: str, prediction: Prediction, image_id: int, **fields: Any) -> None:
        label_images = self.outputs.create_label_images(prediction)
        for pattern, label_image in zip(self.outputs.label_image_patterns, label_images, strict=True):
            self.directory.save_image(pattern.format(name), label_image, compress_level=1)
        for record in self.outputs.create_records(prediction, image_id, name):
            self._file.write(self._separator + json.dumps({"file": str(path), **fields, **record}))
            self._separator = ",\n"
        if self.with_table:
            position = map(fields.get, self._position_columns)
            self._rows.append([str(path), *position, *self.outputs.create_table_row(prediction)])
        self.summary.add_result(path, self.outputs.select_objects(prediction))


def show_predictions(paths: list[Path], spec: ModelSpec, predict_batch: PredictBatch, seconds: float) -> None:
    """Show each visualization in a window for `seconds`."""
    from matplotlib import pyplot  # the import opens the display

    outputs = get_adapter_class(spec.task, "outputs")(spec)
    for path in paths:
        image = read_image(path, spec.pixels)
        pyplot.clf()
        pyplot.imshow(outputs.draw_prediction(image, predict_batch([image], [path])[0]))
        pyplot.axis("off")
        pyplot.pause(seconds)
