"""The description of a data set, independent of its label format."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..errors import UsageError, format_list, pluralize

Task = Literal["classification", "detection", "segmentation", "distillation"]
Alpha = Literal["white", "black", "grey", "drop"]
Appearance = Literal["photo", "mask", ""]


@dataclass(frozen=True)
class Pixels:
    """The conversion of a data set's images to 8-bit RGB. A model stores it and applies it to new images."""

    low: float = 0
    high: float | None = None
    """The values that are black and white in files of more than 8 bits. None is 65535, or 1 for floats."""
    alpha: Alpha = "white"
    """The background color of transparent pixels, or "drop" if the fourth channel is not transparency."""


@dataclass
class Labels:
    """The classes, in the order of the model's outputs, and how the user's files refer to them."""

    names: list[str]
    values: list[int] | None = None
    """Each class's COCO category id, or its value in a mask. A color's value is 0xRRGGBB, with its
    transparency in the high byte if that distinguishes classes."""
    ignore: int | None = None
    """The mask value of unlabeled pixels."""
    colour_masks: bool = False
    palette: list[int] | None = None
    """Each class's color, 0xRRGGBB, if the masks are palette images."""


@dataclass(slots=True)
class Sample:
    """One image and its labels."""

    path: Path
    classes: list[str] = field(default_factory=list)
    """The image's class, the class of each object, or the classes in its mask."""
    objects: list[dict[str, Any]] = field(default_factory=list)
    """COCO annotations without their ids, in the order of `classes`."""
    mask: Path | None = None
    mask_values: list[int | None] | None = None
    """Each class's value in this mask, if its class-name file differs from `Labels.values`. See `read_mask`."""
    size: tuple[int, int] = (0, 0)
    """Width and height, as a viewer shows the image."""
    digest: str = ""
    """A hash of the file's content."""
    thumbnail_checksum: int = 0
    """Equal for files with equal pixels, and rarely for others."""
    thumbnail: bytes = b""
    """Its luminance at 4×4 pixels, which resizing and compression hardly change."""
    orientation: int = 1
    """Its EXIF orientation."""
    appearance: Appearance = ""
    """The kind of image that its number of colors suggests."""


@dataclass(frozen=True)
class ReadOptions:
    """The user's choices for a directory whose files are ambiguous."""

    label_source: str | None = None
    """The name of a format, a label file, a directory of labels, or a CSV column."""
    unlabeled_images: str | None = None
    """What an image without a label file is: "skip" leaves it out, and "background" gives it no objects."""

    def __post_init__(self) -> None:
        if self.unlabeled_images not in (None, "skip", "background"):
            raise UsageError(f"--unlabeled-images must be skip or background, not {self.unlabeled_images}")


@dataclass
class DataSet:
    """A directory's samples, the decisions made in reading them (`notes`), and the errors in them (`problems`)."""

    root: Path
    task: Task
    labels: Labels = field(default_factory=lambda: Labels([]))
    train: list[Sample] = field(default_factory=list)
    val: list[Sample] = field(default_factory=list)
    has_outlines: bool = False
    """Whether a detector can learn masks as well as boxes."""
    split: dict[str, Any] | None = None
    """The record that identifies these images later, and reproduces a generated validation split."""
    evaluation_split: str = ""
    """For evaluation, the split to read as `val`. The training split is then not read."""
    split_names: list[str] = field(default_factory=list)
    """The splits that have labels: "train", "val", "test", and "" for images in none."""
    unused_splits: list[str] = field(default_factory=list)
    pixels: Pixels = field(default_factory=Pixels)
    has_given_pixels: bool = False
    """Whether `pixels` are those of an earlier model or run, and so are not computed."""
    has_given_labels: bool = False
    """The same for the classes of masks."""
    options: ReadOptions = ReadOptions()
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    suspected_errors: dict[str, list[Path]] = field(default_factory=dict)
    """The images with each kind of probable labeling error. They do not prevent training."""

    @property
    def is_resumed(self) -> bool:
        """Whether the data set is read for a run that has already trained on it."""
        return self.has_given_pixels and not self.evaluation_split

    def get_relative_name(self, path: Path) -> str:
        """Return `path` relative to `root`, or unchanged if it is outside `root`."""
        depth = len(self.root.parts)
        return "/".join(path.parts[depth:]) or "." if path.parts[:depth] == self.root.parts else path.as_posix()

    def add_problem(self, path: Path, message: str) -> None:
        self.problems.append(f"{self.get_relative_name(path)}: {message}")

    def add_ambiguity(self, message: str) -> None:
        """Record a problem that the user has to decide. A resumed run keeps its earlier reading, and gets a note."""
        (self.notes if self.is_resumed else self.problems).append(message)

    def format_paths(self, paths: Iterable[Path], limit: int = 5) -> str:
        """Return the first `limit` distinct `paths`, relative to `root`, for a message."""
        names = (
            "the data directory" if path == self.root else self.get_relative_name(path) for path in dict.fromkeys(paths)
        )
        return format_list(names, limit)

    def refuse_problems(self) -> None:
        if self.problems:
            count = pluralize(len(self.problems), "problem")
            raise UsageError("\n  ".join([f"{self.root} has {count}:", *self.problems]))


def count_classes(samples: list[Sample]) -> Counter[str]:
    return Counter(name for sample in samples for name in sample.classes)
