"""The split and the role (images or labels) that the name of a directory, a file or a CSV value indicates."""

import functools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from .listing import group_by_key, normalize_unicode

Role = Literal["image", "label", "auxiliary", ""]
Key = tuple[str, ...]  # common to an image and its label file: the split, the other directories, and the stem

IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages"}
LABEL_WORDS = {"annotations", "annotation", "annot", "ann", "masks", "mask", "labels", "label", "gt", "groundtruth"}
LABEL_WORDS |= {"truth", "segmentations", "segmentation", "semantic", "trimaps"}
_AUXILIARY_WORDS = {"object", "instance", "instances", "visualization"}  # images that accompany the class masks
_NEUTRAL_NAMES = {"data", "default", "photos", "rgb", "raw", "input", "inputs", "frames", "original", "originals"}
_NEUTRAL_NAMES |= {"xml", "xmls", "json", "jsons"}
_GENERIC_WORDS = {"set", "split", *IMAGE_WORDS, *LABEL_WORDS, *_AUXILIARY_WORDS, *_NEUTRAL_NAMES}
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "validate"], "val")
_WEAK_VALIDATION_WORDS = {"dev", "eval", "evaluation"}  # 'test-dev' is a test split, and so is 'eval' beside 'val'


def split_words(name: str) -> list[str]:
    """Split a name into lower-case words: 'TrainSet2017' and 'trainset' both give train and set."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("[a-z]+", re.sub(r"(?<=[a-z])(?=(set|data|annot|images)(?![a-z]))", " ", spaced))


@functools.lru_cache(4096)
def parse_split(name: str) -> str:
    """Return 'train', 'val' or 'test' if `name` has words for exactly one of them, and otherwise ''."""
    words = split_words(name)
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    if not splits and not _WEAK_VALIDATION_WORDS.isdisjoint(words):
        return "val"
    return splits.pop() if len(splits) == 1 else ""


def ends_in_split_word(name: str) -> bool:
    """Whether `name` is like 'cars_test' or 'test_images', and unlike 'test tube'."""
    return any(parse_split(word) for word in _get_specific_words(name)[-1:])


def assign_splits(names: Collection[str]) -> dict[str, str]:
    """Return the split of each of several sibling names, such as the subdirectories of one directory."""
    splits = {name: parse_split(name) for name in names}
    if not any(splits.values()):
        return splits
    topics = {name: " ".join(word for word in _get_specific_words(name) if not parse_split(word)) for name in names}
    splits_by_topic = group_by_key((topics[name], split) for name, split in splits.items())
    has_ordinary_name = any(topics[name] and not split for name, split in splits.items())
    has_split_name = any(map(ends_in_split_word, names))
    evaluation_names = [name for name in names if splits[name] == "val" and _get_specific_words(name)[0][:4] == "eval"]
    has_other_validation = list(splits.values()).count("val") > len(evaluation_names)
    for name in names:
        # 'train_station' beside 'airport' is a scene. Beside 'val_station' or 'val' it is a split.
        if has_ordinary_name and not has_split_name and len(set(splits_by_topic[topics[name]])) == 1:
            splits[name] = ""
        elif has_other_validation and name in evaluation_names:
            splits[name] = "test"
    return splits


def _get_specific_words(name: str) -> list[str]:
    return [word for word in split_words(name) if word not in _GENERIC_WORDS]


def count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of leading elements that both sequences have in common."""
    mismatches = (i for i, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


class Layout:
    """The splits and roles of the directories below `root`. A directory named `label_directory` holds labels."""

    def __init__(self, root: Path, images: list[Path], label_directory: str = "") -> None:
        self.depth, self.label_directory = len(root.parts), label_directory
        self.image_directories = {self.get_directories(path) for path in images}
        edges = {(names[:i], name) for names in self.image_directories for i, name in enumerate(names)}
        self.reassigned_splits = {
            name: split
            for siblings in group_by_key(sorted(edges)).values()
            for name, split in assign_splits(siblings).items()
            if split != parse_split(name)
        }
        self.splits = {self.parse_split(*names) for names in self.image_directories}
        self._parsed: dict[tuple[str, ...], tuple[Role, Key]] = {}

    def get_directories(self, path: Path) -> tuple[str, ...]:
        """Return the names of the directories between the root and `path`."""
        return path.parts[self.depth : -1]

    def parse_split(self, *names: str) -> str:
        """Return the split of the last of `names` that has one, or ''."""
        splits = (self.reassigned_splits.get(name, parse_split(name)) for name in reversed(names))
        return next(filter(None, splits), "")

    def get_split(self, path: Path) -> str:
        """Return the split that the directories above `path` indicate."""
        return self.parse_directories(self.get_directories(path))[1][0]

    def get_file_split(self, path: Path) -> str:
        """Return the split of a label file that covers many images, by its own name or else its directories."""
        return self.parse_split(path.stem) or self.get_split(path)

    def get_role(self, path: Path) -> Role:
        return self.parse_directories(self.get_directories(path))[0]

    def get_key(self, path: Path) -> Key:
        return (*self.parse_directories(self.get_directories(path))[1], normalize_unicode(path.stem))

    def parse_directories(self, directories: tuple[str, ...]) -> tuple[Role, Key]:
        """Return the role of the innermost directory that has one, and the `Key` of a file there without its stem."""
        if directories in self._parsed:
            return self._parsed[directories]
        role: Role = ""
        subsets = []
        for name in directories:
            words, subset = set(split_words(name)), ""
            if words & LABEL_WORDS:
                role = "auxiliary" if words & _AUXILIARY_WORDS and name != self.label_directory else "label"
                subset = name.removesuffix("annot").rstrip("_") if name.endswith("annot") else ""  # CamVid's layout
            elif name == self.label_directory:
                role = "label"
            elif words & IMAGE_WORDS:
                role = "image"
            elif name.lower() in ("instance", "instances"):
                role = "auxiliary"
            else:
                subset = name
            if subset and not self.parse_split(subset) and subset.lower() not in _NEUTRAL_NAMES:
                subsets.append(normalize_unicode(subset))
        return self._parsed.setdefault(directories, (role, (self.parse_split(*directories), *subsets)))
