"""The files of a data directory, shared by all formats so that no file is read twice."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from ..errors import UsageError
from .cache import Cache, get_stat_signature
from .description import DataSet, Task
from .image_finder import ImageFinder
from .images import SUFFIXES
from .layout import IMAGE_WORDS, Layout, split_words
from .listing import filter_images, group_by_key, normalize_unicode
from .mask_files import find_adjacent_masks

_MAX_FILE_BYTES = {".json": 8 * 10**9, ".yaml": 4 * 10**6, ".yml": 4 * 10**6}  # COCO's own file has 0.47 GB
_DEFAULT_MAX_FILE_BYTES = 10**9
# COCO's own download has these beside its instance files.
OTHER_COCO_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_JSON_KEYS = ("images", "annotations", "shapes")  # top-level keys of the supported formats
# A label file has too few non-ASCII bytes to distinguish more code pages. An XML file declares its own.
_TEXT_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "gb18030")


class LabelFileError(UsageError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class JsonFile(NamedTuple):
    path: Path
    content: dict[str, Any]  # for a file with an `error`, the keys that occur in its text
    signature: str | None
    error: str = ""


class FileIndex:
    def __init__(self, data: DataSet, files: list[Path], requested_task: Task | None = None) -> None:
        self.data, self.files, self.requested_task = data, files, requested_task
        self.images = filter_images(files)
        self.layout = Layout(data.root, self.images)
        self.metadata_files: set[Path] = set()
        """The class-name files, split lists and tables that a format has evaluated."""
        self.encodings: dict[str, Path] = {}
        """The first file that was read in each encoding."""
        self._by_suffix = group_by_key(
            (suffix, path) for path in files if (suffix := path.suffix.lower()) not in SUFFIXES
        )
        self._retained: dict[Path, bytes] = {}

    @cached_property
    def encoding_cache(self) -> Cache:
        """Detecting a small file's encoding takes longer than parsing it."""
        return Cache(self.data.root, "encodings")

    def find_by_suffix(self, *suffixes: str) -> list[Path]:
        """Return the files, other than images, with one of these lower-case `suffixes`."""
        return [path for suffix in suffixes for path in self._by_suffix.get(suffix, ())]

    def find_by_name(self, names: tuple[str, ...]) -> list[Path]:
        """Return the files with one of these lower-case `names`, in that order."""
        paths = self.find_by_suffix(*{Path(name).suffix for name in names})
        return sorted((p for p in paths if p.name.lower() in names), key=lambda p: names.index(p.name.lower()))

    def find_broken_links(self) -> list[Path]:
        return [path for path in self.find_by_suffix(*self._by_suffix) if path.is_symlink() and not path.exists()]

    def match_source(self, paths: Iterable[Path], source: str | None = None) -> list[Path]:
        """Return the `paths` that are, or are below, the file or directory `source` (by default `label_source`)."""
        if not (source := source or self.data.options.label_source):
            return []
        part = normalize_unicode(Path(source.replace("\\", "/")).as_posix()).strip("/")
        # The root's name is included, so that a path from the shell's completion matches too.
        depth = len(self.data.root.parts)
        part = part.rpartition(f"{self.data.root.name}/")[2] or part
        return [path for path in paths if f"/{part}/" in normalize_unicode(f"/{'/'.join(path.parts[depth:])}/")]

    def select_files(self, paths: list[Path]) -> list[Path]:
        """Return the `paths` that `label_source` selects, or all of them if it selects none."""
        return self.match_source(paths) or paths

    def read_bytes(self, path: Path, retain: bool = False) -> bytes:
        """Read a label file. With `retain`, keep its content for a later call."""
        if path in self._retained:
            return self._retained[path]
        limit = _MAX_FILE_BYTES.get(path.suffix.lower(), _DEFAULT_MAX_FILE_BYTES)
        try:
            if (size := path.stat().st_size) > limit:
                kind = path.suffix[1:].upper()
                raise UsageError(
                    f"{path} has {size / 1e6:,.0f} MB, and the limit for a {kind} file is {limit / 1e6:,g}"
                )
            content = path.read_bytes() if path.is_file() else b""  # reading a pipe would block
        except OSError as error:
            raise LabelFileError(path, f"cannot be read ({error.strerror})") from error
        if retain:
            self._retained[path] = content
        return content

    def read_text(self, path: Path, retain: bool = False) -> str:
        signature, content = get_stat_signature(path), self.read_bytes(path, retain)
        if not (encoding := self.encoding_cache.get(path, signature)):
            candidates = None if path.suffix.lower() == ".xml" else _TEXT_ENCODINGS
            result = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=candidates)
            self.encoding_cache.put(path, signature, encoding := str(result["encoding"]))
        self.encodings.setdefault(encoding, path)
        try:
            return content.decode(encoding)
        except (LookupError, UnicodeDecodeError) as error:
            raise LabelFileError(path, "it is not text in a known encoding. Save it as UTF-8.") from error

    def read_json(self, path: Path) -> JsonFile:
        """Parse a JSON file. Content other than an object is returned as an empty one."""
        signature, text = get_stat_signature(path), ""
        try:
            content = json.loads(text := self.read_text(path))
        except (LabelFileError, ValueError, RecursionError) as error:
            reason = error.reason if isinstance(error, LabelFileError) else f"it is not valid JSON: {error}"
            return JsonFile(path, {key: None for key in _JSON_KEYS if f'"{key}"' in text}, None, reason)
        content = content if isinstance(content, dict) else {}
        content.pop("imageData", None)  # labelme's copy of the whole image
        return JsonFile(path, content, signature)

    @cached_property
    def json_files(self) -> dict[Path, JsonFile]:
        """The JSON files that may be in a supported format, and those that are invalid."""
        paths = (path for path in self.find_by_suffix(".json") if not path.name.startswith(OTHER_COCO_PREFIXES))
        return {
            file.path: file for file in map(self.read_json, paths) if file.error or file.content.keys() & _JSON_KEYS
        }

    @cached_property
    def adjacent_masks(self) -> dict[Path, Path]:
        """The masks that are in the same directory as their image, and that image."""
        return find_adjacent_masks(self.images)

    @cached_property
    def input_images(self) -> list[Path]:
        """`images` without `adjacent_masks`."""
        return [path for path in self.images if path not in self.adjacent_masks] if self.adjacent_masks else self.images

    @cached_property
    def finder(self) -> ImageFinder:
        return ImageFinder(self.data, self.layout, self.input_images)

    @cached_property
    def has_class_directories(self) -> bool:
        """Whether the images are in two or more directories whose names could be class names."""
        names = {directories[-1] for directories in self.layout.image_directories if directories}
        return sum(not self.layout.parse_split(n) and IMAGE_WORDS.isdisjoint(split_words(n)) for n in names) > 1
