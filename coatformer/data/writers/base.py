"""The interface of a data set writer, and the names of the images in its directory."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np

from ...errors import UsageError, format_list
from ...runtime.atomic import write_files, write_text
from ..description import Labels, Sample, Task
from ..listing import normalize_name, normalize_unicode

_MAX_STEM_BYTES = 200  # of the usual 255, which leaves room for a number and suffixes
_UNSAFE_CHARACTERS = re.compile(r"[/\\?\x00-\x1f\x7f-\x9f\u2028\u2029]|^[.#\s]|\s$")
_RESERVED_STEMS = ("classes", "class_names", "labels", "label")  # readers give files of these names another meaning


class DataSetWriter(ABC):
    """Writes into the empty directory `root`. Call `write_image` and `write_labels` for each image, then `finish`."""

    task: ClassVar[Task] = "detection"
    image_directory: ClassVar[str] = "images"

    def __init__(self, root: Path, labels: Labels) -> None:
        self.root, self.labels = root, labels
        self.class_names = self.convert_class_names()
        """The written name of each of `labels.names`."""
        self._stem_counts = Counter(_RESERVED_STEMS)

    def convert_class_names(self) -> dict[str, str]:
        """Normalize the whitespace, since most formats list one name per line."""
        names = {name: normalize_name(name) for name in self.labels.names}
        counts = Counter(names.values())
        if invalid := [name for name, text in names.items() if counts[text] > 1 or re.search(r"^$|[\0-\x1f]", text)]:
            raise UsageError(
                f"this --format cannot store the class names {format_list(map(repr, invalid))}, which have control "
                "characters or differ only in whitespace. Edit label_names in the model's config.json."
            )
        return names

    def write_image(self, name: str, suffix: str, content: bytes) -> Path:
        """Write an image file under a stem that is unique on any file system, and return its path.

        The directories in `name` become part of the stem. Readers would take one such as `val` for a split.
        """
        truncated = normalize_unicode(name).encode(errors="replace")[-_MAX_STEM_BYTES:].decode(errors="ignore")
        stem = base_stem = _UNSAFE_CHARACTERS.sub("_", truncated)
        while stem.casefold() in self._stem_counts:
            self._stem_counts[base_stem.casefold()] += 1
            stem = f"{base_stem}_{self._stem_counts[base_stem.casefold()]}"
        self._stem_counts[stem.casefold()] = 1
        path = self.root / self.image_directory / f"{stem}{suffix}"
        write_files({path: content})
        return path

    @abstractmethod
    def write_labels(self, sample: Sample, class_map: np.ndarray | None) -> None:
        """A detection format writes `sample.objects`, whose masks are RLE. A segmentation format writes `class_map`."""

    @abstractmethod
    def finish(self) -> None:
        """Write the files that describe the whole data set."""

    def write_lines(self, name: str, lines: Iterable[str]) -> None:
        write_text(self.root / name, "".join(f"{line}\n" for line in lines))
