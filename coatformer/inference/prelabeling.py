"""`predict --format`: the inputs and their predicted labels, as a data set for a labeling tool and for training."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ..data.description import Pixels, Sample
from ..data.video_files import is_video
from ..data.writers import WRITERS
from ..errors import UsageError
from ..runtime.atomic import lock_directory
from ..tasks.registry import get_adapter_class
from .inputs import convert_input_image, decode_input_image
from .output_directory import OutputDirectory
from .predictor import Predictor
from .summary import PredictionSummary, show_progress

_JPEG_SUFFIXES = (".jpg", ".jpeg")
_PORTABLE_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".bmp", ".tif", ".tiff", ".webp")


class _DataSetImage(NamedTuple):
    """`image` is the model's input, and the other fields describe its file in the data set."""

    image: Image.Image
    name: str
    suffix: str
    content: bytes


def write_data_set(directory: OutputDirectory, predictor: Predictor, format_name: str) -> PredictionSummary:
    spec, summary = predictor.spec, PredictionSummary(directory.path.resolve())
    format_names = [name for name, writer_class in WRITERS.items() if writer_class.task == spec.task]
    if format_name not in format_names:
        raise UsageError(f"--format for {spec.task} must be {' or '.join([*format_names, 'csv'])}, not {format_name}")
    outputs = get_adapter_class(spec.task, "outputs")(spec)
    with _stage_directory(directory.path) as root:
        writer = WRITERS[format_name](root, spec.labels)
        for path, input_name in show_progress(directory.input_names.items()):
            with summary.skip_unreadable():
                for image, name, suffix, content in _read_images(path, input_name, spec.pixels):
                    (prediction,) = predictor.predict_batch([image], [path])
                    records = outputs.select_objects(prediction)
                    sample = _create_sample(writer.write_image(name, suffix, content), image.size, records or [])
                    writer.write_labels(sample, prediction.classes)
                    summary.add_result(path, records)
        if summary.count:
            writer.finish()
    return summary


@contextlib.contextmanager
def _stage_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose content moves to `path` if the block raises no exception.

    `path` must be empty, as labels in it may have been corrected, and would mix with the new ones.
    """

    def require_empty() -> None:
        if name := next((name for name in os.listdir(path) if not name.startswith(".")), None):
            raise UsageError(f"a data set needs a new or empty --out, and {path} has {name}. Pass another --out.")

    if path.is_dir():
        require_empty()
    with (
        lock_directory(path, f"another command is writing to {path}. Pass another --out."),
        tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as temporary_directory,
    ):
        yield Path(temporary_directory)
        require_empty()
        for name in os.listdir(temporary_directory):
            Path(temporary_directory, name).rename(path / name)


def _read_images(path: Path, input_name: str, pixels: Pixels) -> Iterator[_DataSetImage]:
    """Yield the image, or each frame of the video. A file is copied unless tools would disagree on its pixels."""
    name = os.path.splitext(input_name)[0]
    if is_video(path):
        from ..data.video import read_frames  # only videos need PyAV

        for index, frame in enumerate(show_progress(read_frames(path))):
            yield _encode_image(frame.image, f"{name}_{index:06d}", ".jpg")
        return
    decoded, suffix = decode_input_image(path, pixels), path.suffix
    image = convert_input_image(decoded, path, pixels)
    if decoded.orientation == 1 and suffix.lower() in _PORTABLE_SUFFIXES:
        yield _DataSetImage(image, name, suffix, decoded.content)
    else:
        yield _encode_image(image, name, suffix if suffix.lower() in _JPEG_SUFFIXES else ".png")


def _encode_image(image: Image.Image, name: str, suffix: str) -> _DataSetImage:
    buffer = io.BytesIO()
    image.save(buffer, "PNG" if suffix == ".png" else "JPEG", quality=95, subsampling=0)
    return _DataSetImage(image, name, suffix, buffer.getvalue())


def _create_sample(path: Path, size: tuple[int, int], records: list[dict[str, Any]]) -> Sample:
    """Leave out boxes with a side under one pixel, as the readers do."""
    objects: list[dict[str, Any]] = [
        record | {"bbox": [round(value, 2) for value in record["bbox"]]}
        for record in records
        if min(record["bbox"][2:]) >= 1
    ]
    return Sample(path, [item["label"] for item in objects], objects, size=size)
