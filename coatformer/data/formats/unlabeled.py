"""Images without labels, in any arrangement of directories."""

import math
from pathlib import Path

from ...errors import format_list, pluralize
from ..description import Sample
from ..file_index import FileIndex
from ..inspection import inspect_images
from ..layout import ends_in_split_word, parse_split
from ..listing import group_by_key
from ..mask_files import contains_masks
from ..split import build_split_record
from . import FORMATS
from .segmentation import SegmentationFormat

_MIN_IMAGES = 3
_HELD_OUT_FRACTION, _MAX_HELD_OUT = 0.05, 256


def read_unlabeled_images(index: FileIndex) -> None:
    """Read every image that is not in a validation or test split, and hold out a few to monitor the training."""
    data, images = index.data, list_input_images(index)
    if mask_count := len(index.images) - len(images):
        data.notes.append(f"Not used (masks): {pluralize(mask_count, 'image file')}.")
    reserved = {parent: _find_reserved_ancestor(parent.relative_to(data.root)) for parent in {p.parent for p in images}}
    data.train = [Sample(path) for path in images if not reserved[path.parent]]
    if names := sorted(set(reserved.values()) - {""}):
        count = pluralize(len(images) - len(data.train), "image file")
        data.notes.append(f"Not used (validation and test splits): {count} in {format_list(names)}.")
    inspect_images(data)
    digests = sorted({sample.digest for sample in data.train})
    if len(digests) < _MIN_IMAGES:
        message = f"distillation needs at least {_MIN_IMAGES} different photos, and there are {len(digests)}."
        data.problems.append(" ".join([message, *data.notes]))
    held_out = set(digests[: min(_MAX_HELD_OUT, math.ceil(_HELD_OUT_FRACTION * len(digests)))])
    data.val = [sample for sample in data.train if sample.digest in held_out]
    data.train = [sample for sample in data.train if sample.digest not in held_out]
    data.split = build_split_record(data)


def list_input_images(index: FileIndex) -> list[Path]:
    """Return the images without the masks: those of a known format, and directories of masks with a name for labels."""
    formats = [format_class(index) for format_class in FORMATS if issubclass(format_class, SegmentationFormat)]
    masks = {path for fmt in formats if fmt.detect() for path in (*fmt.label_files, *fmt.other_files)}
    images = [path for path in index.input_images if path not in masks]
    suspects = group_by_key(
        (path.parent, path) for path in images if index.layout.get_role(path) in ("label", "auxiliary")
    )
    masks = {path for paths in suspects.values() if contains_masks(paths) for path in paths}
    return [path for path in images if path not in masks]


def _find_reserved_ancestor(path: Path) -> str:
    """Return the directory at or above `path` named like 'ILSVRC2012_img_val' or 'cars_test', but not 'test tube'."""
    for directory in [*reversed(path.parents), path]:
        split = parse_split(directory.name)
        if split == "val" or (split == "test" and ends_in_split_word(directory.name)):
            return directory.as_posix()
    return ""
