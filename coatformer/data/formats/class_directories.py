"""One directory per class, with or without split directories above them."""

import re
from collections.abc import Iterator
from pathlib import Path

from ...errors import UsageError, format_list
from ..description import DataSet, Sample
from ..file_index import FileIndex
from ..layout import IMAGE_WORDS, parse_split, split_words
from ..listing import OUTPUT_RECORD, group_by_key, normalize_unicode
from ..mask_files import strip_mask_suffix
from ..unread_files import describe_unread_files
from .classification import ClassificationFormat

_SUPPORTED_FORMATS = (
    "Labels can be one directory per class, a CSV file of image names and classes, COCO, YOLO, Pascal VOC or labelme "
    "files, or masks of the images' names in a directory named 'masks'. Only the distill_ recipes need none."
)
_MASK_DIRECTORY = re.compile(
    r"(^|/)(segmentation(class|object)|gt(fine|coarse)|\w+annot|semantic(_rgb)?|masks|labels|annotations)/",
    re.IGNORECASE,
)

Entry = tuple[tuple[str, ...], Path]  # the directories above an image that are still to interpret, and the image


class ClassDirectories(ClassificationFormat):
    """The fallback for any directory, so it needs no `detect`. The items are `Entry`s."""

    name, description = "directories", "class directories"

    def list_splits(self) -> dict[str, list[Entry]]:
        self.empty_directories = set[str]()
        return self._group_by_split([(self.layout.get_directories(path), path) for path in self.images])

    def list_images(self, items: list[Entry]) -> Iterator[Path]:
        return (path for _, path in items)

    def read_samples(self, items: list[Entry]) -> list[Sample]:
        self.empty_directories |= _check_class_directories(self.index, items)
        return [Sample(path, [normalize_unicode(directories[0])]) for directories, path in items if directories]

    def read(self) -> None:
        super().read()
        data = self.data
        if empty := sorted(self.empty_directories - set(data.labels.names)):
            data.notes.append(f"Not classes, because they hold no images: {format_list(empty)}.")
        if len(data.labels.names) < 2 and not data.evaluation_split and (unread := describe_unread_files(self.index)):
            data.problems.append(f"{unread} {_SUPPORTED_FORMATS}")
        _check_no_masks(data)

    def _group_by_split(self, entries: list[Entry]) -> dict[str, list[Entry]]:
        """Return the entries of each split, without the directories above the class directories."""
        children = _group_by_directory(entries)
        splits = {name: self.layout.parse_split(name) for name in children}
        named = {name: _strip_repeated_split(items) for name, items in children.items() if splits[name]}
        # A training split has class directories in it, and a class of railway trains does not.
        class_count = max((len(_group_by_directory(items)) for items in named.values()), default=0)
        only_splits = len(named) == len(children) and (class_count or all(len(split_words(n)) == 1 for n in named))
        if named and (class_count > 1 or only_splits):
            classes = {name for items in named.values() for name in _group_by_directory(items)}
            others = (entry for entry in entries if entry[0] and entry[0][0] not in named)
            unnamed = [
                (names if names[0] in classes else names[1:], path)
                for names, path in others
                if classes.intersection(names)
            ]
            return {"": unnamed} | group_by_key((splits[name], item) for name, items in named.items() for item in items)
        if len(children) == 1 and _group_by_directory(*children.values()):  # a wrapper, such as an unpacked archive
            return self._group_by_split(*children.values())
        return {"": entries}


def collect_class_samples(data: DataSet, files: list[Path]) -> None:
    ClassDirectories(FileIndex(data, files)).collect_samples()


def _group_by_directory(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Group the entries by their outermost directory, and remove it from them."""
    return group_by_key((directories[0], (directories[1:], path)) for directories, path in entries if directories)


def _strip_repeated_split(entries: list[Entry]) -> list[Entry]:
    """Remove a directory that only repeats the split, as in 'train/train/cat'."""
    children = _group_by_directory(entries)
    if len(children) == 1 and parse_split(*children) and _group_by_directory(*children.values()):
        return next(iter(children.values()))
    return entries


def _check_class_directories(index: FileIndex, entries: list[Entry]) -> set[str]:
    """Raise an error for directories that are unlikely to be classes. Return the names of those without images."""
    directories, path = max(entries, key=lambda entry: bool(entry[0]))
    parent = path.parents[len(directories)]
    children = {name: frozenset(_group_by_directory(items)) for name, items in _group_by_directory(entries).items()}
    if not children or any(name.lower() in IMAGE_WORDS for name in children):
        sentences = f"found no labels for the images in {parent}.", describe_unread_files(index), _SUPPORTED_FORMATS
        raise UsageError(" ".join(filter(None, sentences)))
    layouts = list(children.values())
    for name, inner in children.items():
        if len(inner) > 1 and (layouts.count(inner) > 1 or inner <= children.keys() or all(map(parse_split, inner))):
            raise UsageError(
                f"in {parent}, it is unclear whether '{name}' is a class or holds the classes or splits "
                f"{format_list(sorted(inner))}. Pass the directory that holds the class directories, name split "
                "directories 'train' and 'val', or move each class's images into one directory."
            )
    empty = [child for child in parent.iterdir() if child.is_dir() and child.name not in children]
    empty = [child for child in empty if not any((path / OUTPUT_RECORD).exists() for path in (child, parent))]
    return {normalize_unicode(child.name) for child in empty if not child.name.startswith((".", "__"))}


def _check_no_masks(data: DataSet) -> None:
    """Report masks in an unsupported layout, which have few colors and the size and name or number of a photo."""

    def get_pairing_key(sample: Sample) -> tuple[object, ...]:
        return sample.size, *(re.findall(r"\d+", sample.path.stem) or [strip_mask_suffix(sample.path.stem)])

    samples = data.train + data.val
    if len(mask_like := [sample for sample in samples if sample.appearance == "mask"]) < max(2, len(samples) / 5):
        return
    photos = {get_pairing_key(sample): sample for sample in samples if sample.appearance == "photo"}
    paired = [sample for sample in mask_like if get_pairing_key(sample) in photos]
    in_mask_directory = [
        sample.path for sample in mask_like if _MASK_DIRECTORY.search(data.get_relative_name(sample.path))
    ]
    if len(paired) >= 0.8 * len(mask_like):
        data.problems.append(
            f"{len(paired)} images look like masks of others, as {data.get_relative_name(paired[0].path)} does of "
            f"{data.get_relative_name(photos[get_pairing_key(paired[0])].path)}. For a segmenter, put the photos in "
            "'images' and their masks, under the same names, in 'masks'. If they are images of a class, give them "
            "other names."
        )
    elif len(in_mask_directory) > len(mask_like) / 3:
        data.problems.append(
            f"{data.format_paths(in_mask_directory, 3)} look like masks, but there are no photos of the same names. "
            "Add them in 'images', or export again with the images."
        )
