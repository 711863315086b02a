"""Recursive listing of a directory, and normalization of the names in it."""

import json
import os
import re
import unicodedata
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TypeVar

from ..errors import UsageError
from .images import SUFFIXES

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

OUTPUT_RECORD = ".written.json"  # a JSON list of the output files below its directory, or an object with those keys
_MAX_FILES, _MAX_DIRECTORIES = 20_000_000, 1_000_000  # ImageNet-22K has 14.2 million images
_SYSTEM_DIRECTORIES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
_SURROGATES = re.compile("[\udc80-\udcff]+")  # the bytes of a file name that the locale's encoding cannot decode


def list_files(root: Path) -> list[Path]:
    """List the files below `root` in sorted order, following links. Skip hidden, system and recorded output files."""

    def raise_error(error: OSError) -> None:
        raise UsageError(f"cannot list {error.filename}: {error.strerror}") from error

    listings, file_count = [], 0
    outputs: set[Path] = set()
    for current, children, names in os.walk(root, onerror=raise_error, followlinks=True):
        directory = Path(current)
        if directory.is_symlink() and directory != root and directory.resolve() in map(Path.resolve, directory.parents):
            children.clear()  # a link to an ancestor
            continue
        children[:] = sorted(name for name in children if not name.startswith(".") and name not in _SYSTEM_DIRECTORIES)
        if OUTPUT_RECORD in names:
            outputs |= _read_output_record(directory)
        listings.append((directory, "/".join(names)))  # one string saves memory until the limits are checked
        file_count += len(names)
        if file_count > _MAX_FILES or len(listings) > _MAX_DIRECTORIES:
            limit = f"{_MAX_FILES:,} files or {_MAX_DIRECTORIES:,} directories"
            raise UsageError(f"{root} holds more than the limit of {limit}")
    files = [
        directory / name for directory, names in listings for name in sorted(names.split("/")) if name[:1] not in "."
    ]
    return [path for path in files if path not in outputs] if outputs else files


def _read_output_record(directory: Path) -> set[Path]:
    try:
        return {directory / name for name in json.loads((directory / OUTPUT_RECORD).read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        advice = "Remove it, and the results that it lists."
        raise UsageError(f"{directory / OUTPUT_RECORD} cannot be read ({error}). {advice}") from error


def filter_images(files: Iterable[Path]) -> list[Path]:
    return [path for path in files if path.suffix.lower() in SUFFIXES]


def normalize_unicode(name: str) -> str:
    """Convert to NFC, in which names are compared. macOS stores 'é' as two code points, other systems as one."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", _SURROGATES.sub(_decode_surrogates, name))


def _decode_surrogates(match: re.Match[str]) -> str:
    return match[0].encode("ascii", "surrogateescape").decode("utf-8", "surrogateescape")


def normalize_name(text: str) -> str:
    """Normalize the Unicode form and the whitespace of a typed name."""
    return " ".join(normalize_unicode(text).split())


def group_by_key(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups
