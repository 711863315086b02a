"""What `predict` and `explain` report: their progress, and a summary of their outputs."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from ..errors import UnreadableImageError

PREDICTIONS = "predictions.json"
TABLE = "predictions.csv"

T = TypeVar("T")


@dataclass
class OutputSummary:
    out: Path
    pictures: list[Path] = field(default_factory=list)
    """The visualizations."""
    unreadable: list[str] = field(default_factory=list)
    """Each input that was skipped, and the reason."""
    count: int = 0
    """The number of images and frames that have results."""

    @contextlib.contextmanager
    def skip_unreadable(self) -> Iterator[None]:
        try:
            yield
        except UnreadableImageError as error:
            self.unreadable.append(str(error))


@dataclass
class PredictionSummary(OutputSummary):
    without_objects: list[Path] = field(default_factory=list)
    """The images in which a detector found nothing. A video is listed once for each such frame."""

    def add_result(self, path: Path, objects: list[dict[str, Any]] | None) -> None:
        self.count += 1
        if objects == []:
            self.without_objects.append(path)

    @functools.cached_property
    def records(self) -> list[dict[str, Any]]:
        """The content of `predictions.json`, read on first access."""
        return json.loads((self.out / PREDICTIONS).read_bytes())


def show_progress(images: Iterable[T]) -> Iterable[T]:
    """Show a progress bar on a terminal, if tqdm is installed."""
    if not (sys.stderr and sys.stderr.isatty() and find_spec("tqdm")):
        return images
    from tqdm import tqdm

    return tqdm(images, unit="image", leave=False)
