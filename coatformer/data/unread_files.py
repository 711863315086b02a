"""Identification of the files that may hold labels in a format that was not read."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from .file_index import OTHER_COCO_PREFIXES, FileIndex
from .layout import LABEL_WORDS, parse_split, split_words
from .listing import filter_images, group_by_key
from .split_columns import is_split_heading

_TEXT_FORMATS = {".xml": "XML", ".json": "JSON", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines", ".txt": "text"}
_TEXT_FORMATS |= {".csv": "CSV", ".tsv": "CSV", ".geojson": "GeoJSON"}
_BINARY_FORMATS = {".mat": "MATLAB", ".npy": "NumPy", ".npz": "NumPy", ".parquet": "Parquet", ".h5": "HDF5"}
_BINARY_FORMATS |= {".tfrecord": "TFRecord", ".record": "TFRecord", ".roi": "ImageJ regions", ".shp": "shapefiles"}
_BINARY_FORMATS |= dict.fromkeys([".xlsx", ".xls", ".ods", ".numbers"], "a spreadsheet to save as CSV")
_FORMAT_BY_SUFFIX = _TEXT_FORMATS | _BINARY_FORMATS | {".zip": "an archive to unpack"}
_FORMAT_BY_PATTERN = {
    rb"<annotations>": "CVAT XML",
    rb"<annotation[ >]": "Pascal VOC XML",
    rb'"from_name"|"rectanglelabels"|"polygonlabels"': "Label Studio JSON",
    rb'"shape_attributes"|"_via_': "VIA JSON",
    rb'"geometryType"|"classTitle"': "Supervisely JSON",
    rb'(?s)"annotations?".*"coordinates"': "Create ML JSON",
    rb'"dm_format_version"|"attr":': "Datumaro JSON",
    rb'"shapes"': "labelme JSON",
    rb'(?s)^\s*\{\s*"classes".*"labels"|"_media_type"': "FiftyOne JSON",
    rb"(?m)^(-?[\d.]+ ){8}[A-Za-z]": "DOTA text",
    rb"(?m)^[A-Za-z]\w*( -?[\d.]+){14}": "KITTI text",
}
_DOCUMENTATION_NAME = re.compile("licen[cs]e|readme|notes|citation|requirements", re.IGNORECASE)
_MAX_PROBED_FILES, _PROBED_BYTES = 5, 8192


def find_label_like_files(index: FileIndex, read_paths: Collection[Path], unlabeled_images: list[Path]) -> list[Path]:
    """Return the files outside `read_paths` whose content, or whose name and content together, indicate labels.

    So do files that name, or are named after, only `unlabeled_images`, unless they list a test split.
    """
    paths = [path for path in _list_candidates(index) if path not in read_paths and path not in index.metadata_files]
    groups = group_by_key(((path.parent, path.suffix.lower()), path) for path in paths)
    image_names = {path.name for path in index.images} if groups else set()
    unlabeled_names = {path.name for path in unlabeled_images}
    unlabeled_stems = {path.stem for path in unlabeled_images}
    other_stems = {path.stem for path in set(index.images) - set(unlabeled_images)} if groups else set()
    label_files = []
    for (_, suffix), siblings in groups.items():
        # Of many siblings, which are a file per image, the first few stand for all.
        if len(siblings) > _MAX_PROBED_FILES and _identify_format(siblings):
            label_files += siblings
            continue
        if other_stems.isdisjoint(path.stem for path in siblings):
            label_files += [path for path in siblings if path.stem in unlabeled_stems]
        named = {path for path in siblings if LABEL_WORDS.intersection(split_words(path.stem))}
        for path in sorted(siblings, key=lambda path: path not in named)[:_MAX_PROBED_FILES]:
            names = image_names.intersection(_read_tokens(path))
            is_named = path in named and (suffix in _BINARY_FORMATS or names)
            lists_unlabeled = names and names <= unlabeled_names and not re.search("(?i)test|submission", path.stem)
            if _identify_format([path]) or is_named or (lists_unlabeled and not _is_prose(path)):
                label_files.append(path)
    return label_files


def find_split_files(index: FileIndex, read_paths: Collection[Path]) -> list[Path]:
    """Return the files outside `read_paths` that name training images, and have splits in their name or content.

    If the data set has splits, only a file that is named after an evaluation split contradicts them.
    """
    data = index.data
    paths = [path for path in index.find_by_suffix(*_TEXT_FORMATS, ".lst", ".list") if path not in read_paths]
    if data.val or data.unused_splits:  # VOC's ImageSets has the splits of other tasks too
        paths = [path for path in paths if _has_evaluation_name(path) and "ImageSets" not in path.parts]
    used = {sample.path for sample in data.train} if paths else set()
    # The images of other splits often have the names of training images.
    others = (path for path in index.images if index.layout.get_split(path) in ("val", "test") and path not in used)
    stems = {path.stem for path in used} - {path.stem for path in others} if paths else set()
    split_files = []
    for path in paths:
        if path in index.metadata_files or path.stem in stems or _DOCUMENTATION_NAME.search(path.stem):
            continue
        tokens = _read_tokens(path)
        file_names = {image.stem for image in filter_images(map(Path, tokens))}
        names = (file_names or tokens) & stems
        # In a file of settings or results, a few numbers may be the stems of images by chance.
        is_list = not all(map(str.isdecimal, names)) or len(names) >= min(10, len(stems) / 2, len(tokens) / 2)
        has_splits = _has_evaluation_name(path) or any(
            is_split_heading(word) for word in (path.stem, *filter(str.isidentifier, tokens))
        )
        if names and (file_names or is_list) and has_splits and not _is_prose(path):
            split_files.append(path)
    return split_files


def describe_files(index: FileIndex, paths: list[Path]) -> str:
    """Name the format of each group of `paths`, with examples."""
    groups = group_by_key((path.suffix.lower(), path) for path in paths)
    return "; ".join(
        f"{_identify_format(files) or _FORMAT_BY_SUFFIX[suffix]} ({index.data.format_paths(files, 2)})"
        for suffix, files in groups.items()
    )


def describe_unread_files(index: FileIndex) -> str:
    """Return a sentence on every file that may hold labels, for a directory in which none were found; or ''."""
    data, descriptions = index.data, [describe_files(index, _list_candidates(index))]
    if instance_masks := [path for path in index.images if path.parent.name.lower() in ("instance", "instances")]:
        descriptions.append(f"masks of instance ids ({data.format_paths(instance_masks, 2)})")
    if masks := [
        path for path in index.images if {"mask", "masks"}.intersection(split_words(data.get_relative_name(path)))
    ]:
        descriptions.append(f"masks that are not named after one image each ({data.format_paths(masks, 2)})")
    text = "; ".join(filter(None, descriptions))
    return text and f"These files were not read as labels: {text}."


def _list_candidates(index: FileIndex) -> list[Path]:
    paths = index.find_by_suffix(*_FORMAT_BY_SUFFIX)
    return [p for p in paths if not _DOCUMENTATION_NAME.search(p.stem) and not p.name.startswith(OTHER_COCO_PREFIXES)]


def _has_evaluation_name(path: Path) -> bool:
    return parse_split(path.stem) in ("val", "test")


def _identify_format(paths: list[Path]) -> str:
    heads = map(_read_head, paths[:_MAX_PROBED_FILES])
    return next((name for head in heads for regex, name in _FORMAT_BY_PATTERN.items() if re.search(regex, head)), "")


def _is_prose(path: Path) -> bool:
    """Whether a text file has mostly words, in lines that are longer than a list's."""
    head = _read_head(path) if path.suffix.lower() == ".txt" else b""
    word_count = sum(map(bytes.isalpha, fields := head.split()))
    return word_count > max(len(fields) / 3, 2 * len(head.strip().splitlines()))


def _read_tokens(path: Path) -> set[str]:
    """Return the words and file names at the start of a file. Removing the null bytes covers UTF-16."""
    return set(re.findall(r"[\w.-]+", _read_head(path).replace(b"\0", b"").decode(errors="replace")))


def _read_head(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_PROBED_BYTES)
    return b""
