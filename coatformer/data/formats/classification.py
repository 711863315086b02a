"""The base class of the formats that give each image one class."""

import re
from collections.abc import Collection

from ...errors import format_list
from ..class_checks import check_name_variants
from ..description import Labels, Sample
from ..inspection import inspect_images
from .base import Format

_UNLABELED_NAMES = {"unlabeled", "unlabelled", "unsorted", "test", "?"}
_MISSING_VALUES = {"NA", "N/A", "NaN", "nan", "NULL"}  # case-sensitive: 'Na' is sodium


class ClassificationFormat(Format[Sample]):
    task = "classification"

    def collect_samples(self) -> None:
        """Fill in the samples and the classes without inspecting the images."""
        data, splits = self.data, self.read_train_and_val()
        if data.options.unlabeled_images == "skip":
            skipped = _find_placeholder_classes({sample.classes[0] for samples in splits for sample in samples})
            splits = [[sample for sample in samples if sample.classes[0] not in skipped] for samples in splits]
        data.train, data.val = splits
        data.labels = Labels(sorted({sample.classes[0] for sample in data.train}))

    def read(self) -> None:
        self.collect_samples()
        data, names = self.data, self.data.labels.names
        inspect_images(data)
        if not data.evaluation_split:
            check_name_variants(data)
            if not data.options.unlabeled_images and (unlabeled := _find_placeholder_classes(names)):
                data.add_ambiguity(
                    f"the class '{unlabeled[0]}' seems to hold images without a label. Pass --unlabeled-images skip to "
                    "leave them out, or --unlabeled-images background to keep the class."
                )
            if len(names) < 2:
                data.problems.append(
                    f"a classifier needs two or more classes, and there is only '{format_list(names)}'"
                )
        first: dict[str, Sample] = {}
        if conflicts := [s.path for s in data.train + data.val if first.setdefault(s.digest, s).classes != s.classes]:
            data.notes.append(f"These images are in another class as well: {data.format_paths(conflicts)}.")


def _find_placeholder_classes(names: Collection[str]) -> list[str]:
    """Return the `names` that mark a missing label. A single negative number does, except in the pair -1 and 1."""
    placeholders = [name for name in names if name.lower() in _UNLABELED_NAMES or name in _MISSING_VALUES]
    negative = [name for name in names if re.fullmatch(r"-\d+", name)]
    is_signed = len(negative) > 1 or set(names) - set(placeholders) in ({"-1", "1"}, {"-1", "+1"})
    return placeholders if is_signed else placeholders + negative
