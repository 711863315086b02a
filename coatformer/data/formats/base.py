"""The interface of a label format, the selection of its splits, and the report on the files that it used."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from ...errors import UsageError, pluralize
from ..description import Task
from ..file_index import FileIndex
from ..layout import split_words
from ..listing import group_by_key

S = TypeVar("S")
_PREDICTION_WORDS = {"pred", "preds", "predicted", "prediction", "predictions", "inference", "oof"}


class Format(Generic[S]):
    """A format implements `detect`, `list_splits` and `read_samples`. The base class of its task implements `read`."""

    task: ClassVar[Task]
    name: ClassVar[str]  # its value of --label-source
    description: ClassVar[str]  # for messages
    allows_class_directories = False
    """Whether the directories of its images may also be the classes of a classifier."""

    def __init__(self, index: FileIndex) -> None:
        self.index, self.data, self.layout, self.images = index, index.data, index.layout, index.input_images
        self.label_files: list[Path] = []
        """The files that hold its labels, in all splits. Set by `detect`."""
        self.other_files: set[Path] = set()
        """The files of this format that it does not read, such as those that --label-source deselects."""
        self._unused_split_images: dict[Path, str] = {}

    def detect(self) -> bool:
        """Whether the directory has labels in this format."""
        raise NotImplementedError

    def list_splits(self) -> dict[str, list[Any]]:
        """Return items, usually image paths, by split: 'train', 'val', 'test', or '' where none is given."""
        raise NotImplementedError

    def list_images(self, items: list[Any]) -> Iterable[Path]:
        """Return the images of `items`. Override this if the items are not image paths."""
        return items

    def read_samples(self, items: list[Any]) -> Iterable[S]:
        """Read the labels of one split's `items`."""
        raise NotImplementedError

    def read(self) -> None:
        """Fill in `data` and validate it."""
        raise NotImplementedError

    def is_selected(self) -> bool:
        """Whether --label-source refers to this format."""
        return self.is_forced() or bool(self.index.match_source(self.label_files))

    def is_forced(self) -> bool:
        """Whether --label-source has this format's name, which overrides the checks for unread splits."""
        return self.data.options.label_source == self.get_source_name()

    def get_source_name(self) -> str:
        """Return the value of --label-source that forces the present reading."""
        return self.name

    def select_label_files(self, paths: list[Path]) -> None:
        """Set `label_files` to those of `paths` that --label-source selects."""
        self.label_files = self.index.select_files(paths)
        self.other_files |= set(paths) - set(self.label_files)

    def exclude_prediction_files(self, has_other_labels: bool) -> None:
        """Remove files such as predictions.csv from `label_files`, unless they are selected or the only labels."""
        paths = [path for path in self.label_files if _PREDICTION_WORDS.intersection(split_words(path.stem))]
        if paths and not self.index.match_source(paths) and (has_other_labels or len(paths) < len(self.label_files)):
            self.index.metadata_files.update(paths)
            self.label_files = [path for path in self.label_files if path not in self.index.metadata_files]
            self.data.notes.append(f"Not used (predictions): {self.data.format_paths(paths)}.")

    def report_merged_predictions(self, has_scores: dict[Path, bool]) -> None:
        """Report label files that would be merged, if only some of them have confidence scores."""
        if len(paths := group_by_key((value, path) for path, value in has_scores.items())) > 1 and not self.is_forced():
            self.data.add_ambiguity(
                f"the labels in {self.data.format_paths(paths[True])} have confidence scores like predictions, and "
                f"those in {self.data.format_paths(paths[False])} do not. Choose a file with --label-source, or pass "
                f"--label-source {self.get_source_name()} to merge them."
            )

    def report_ambiguous_splits(self, label_file: Path, reasons: Iterable[str]) -> None:
        """Report the `reasons` from `parse_split_columns`, unless directories or --label-source decide."""
        if "val" in self.layout.splits or self.is_forced():
            return
        for reason in dict.fromkeys(filter(None, reasons)):
            name = self.data.get_relative_name(label_file)
            self.data.add_ambiguity(f"{name}: {reason}, or pass --label-source {self.get_source_name()} to ignore it.")

    def read_train_and_val(self) -> list[list[S]]:
        """Read the two splits that are used. If there is only one, it is the first list and the second is empty."""
        data, splits = self.data, self.list_splits()
        present = data.split_names = [split for split in ("train", "", "val", "test") if splits.get(split)]
        if not present:
            raise UsageError("\n  ".join([f"no image in {data.root} has labels.", *data.problems, *data.notes]))
        if present[0] in ("val", "test") and not data.evaluation_split and not data.problems:
            self._check_no_training_directory()
        validation = data.evaluation_split or "val"
        used = [present[0], validation] if validation in present[1:] else present[:1]
        data.unused_splits = [split for split in present if split not in used]
        if not data.evaluation_split:
            self._record_unused_splits(splits, used)
        train_items, val_items = splits[used[0]], splits[validation] if len(used) > 1 else []
        train = [] if val_items and data.evaluation_split else list(self.read_samples(train_items))
        # A list of all images includes those that the list of another split reserves.
        reserving = {"train": ["test"], "": ["val", "test"]}.get(used[0], []) if train else []
        reserved = {path for split in reserving for path in self.list_images(splits.get(split, []))}
        train = [sample for sample in train if self.get_image(sample) not in reserved] or train
        return [train, list(self.read_samples(val_items)) if val_items else []]

    def get_image(self, sample: Any) -> Path:
        """Return the image of a result of `read_samples`."""
        return sample.path

    def report_images(self) -> list[Path]:
        """Add notes that account for every image file. Return the images that are unused for lack of labels."""
        data, samples = self.data, self.data.train + self.data.val
        used = {sample.path for sample in samples}
        masks = {sample.mask for sample in samples if sample.mask}
        directories = data.format_paths(
            (Path(*parts) for parts in dict.fromkeys(s.path.parts[:-1] for s in samples)), 3
        )
        mask_count = f" and {pluralize(len(masks), 'mask')}" if masks else ""
        data.notes.append(
            f"Read {self.describe_source()}. Of {pluralize(len(self.index.images), 'image file')}, that covers "
            f"{pluralize(len(used), 'image')}{mask_count}, in {directories}."
        )
        if data.problems or data.evaluation_split:  # an image with a problem is reported as that
            return []
        unused = (path for path in self.index.images if path not in used and path not in masks)
        known_masks = {*self.label_files, *self.other_files, *self.index.adjacent_masks}
        groups = group_by_key((self._explain_unused_image(path, known_masks), path) for path in unused)
        for reason, paths in groups.items():
            count = pluralize(len(paths), "image file")
            data.notes.append(f"Not used ({reason or 'no labels'}): {count} ({data.format_paths(paths, 3)}).")
        return groups.get("", [])

    def describe_source(self) -> str:
        """Name the format, and its label files or their directories."""
        paths = self.label_files if len(self.label_files) <= 3 else [path.parent for path in self.label_files]
        return f"{self.description} from {self.data.format_paths(paths, 3)}" if paths else self.description

    def _explain_unused_image(self, path: Path, known_masks: set[Path]) -> str:
        if path in known_masks:
            return "masks"
        split = self._unused_split_images.get(path, "test" if self.layout.get_split(path) == "test" else None)
        if split is None:
            return ""
        return f"the {split} split" if split else "in no split"

    def _record_unused_splits(self, splits: dict[str, list[Any]], used: list[str]) -> None:
        data = self.data
        for split in data.unused_splits:
            self._unused_split_images |= dict.fromkeys(self.list_images(splits[split]), split)
        if "" in data.unused_splits:
            train, *val = ({*self.list_images(splits[split])} for split in used)
            unassigned = [path for path, split in self._unused_split_images.items() if not split]
            unassigned = [path for path in unassigned if not any(path in images for images in (train, *val))]
            if len(unassigned) > (len(train) if val else 0):
                data.add_ambiguity(
                    f"there is a training split, and {pluralize(len(unassigned), 'labeled image')} in no split "
                    f"({data.format_paths(unassigned, 3)}). Assign them to 'train', 'val' or 'test', or move them away."
                )

    def _check_no_training_directory(self) -> None:
        """If the training split is empty by accident, the validation images must not replace it."""
        data, parse_split = self.data, self.layout.parse_split
        for path in (*data.root.glob("[!.]*"), *data.root.glob("[!.]*/[!.]*")):
            *parents, name = data.get_relative_name(path).split("/")
            if parse_split(name) == "train" and not parse_split(*parents) and path.is_dir():
                data.add_problem(path, "it holds no labeled images. Fill it, or remove it to train on the other split.")
                return
