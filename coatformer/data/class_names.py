"""Files that list the class names."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError
from .file_index import FileIndex, LabelFileError
from .layout import count_common_prefix, split_words
from .listing import group_by_key, normalize_name, normalize_unicode
from .yaml_config import YamlConfig

PLAIN_NAME_FILES = ("classes.txt", "class_names.txt", "labels.txt")
_COLOR_MAP_LINES = {  # CVAT's two kinds of label map
    "labelmap.txt": r"(?P<name>.+?):(?: *(?P<r>\d{1,9}) *, *(?P<g>\d{1,9}) *, *(?P<b>\d{1,9}) *)?(?::[^:\d]*){0,2}",
    "label_colors.txt": r"(?P<r>\d{1,9})\s+(?P<g>\d{1,9})\s+(?P<b>\d{1,9})\s+(?P<name>.+)",
}
_NUMBERED_LINES = (  # '1 dog' or "1: 'dog',"; and 'dog 1' or 'dog=1'
    r"""(?P<id>-?\d{1,9})(?P<separator> ?[:,;=\t]|[.)]? (?:- )?)\s*["']?(?P<name>.+?)["']?,?""",
    r"""["']?(?P<name>.+?)["']?(?P<separator> ?[:,;=\t]| ) ?(?P<id>-?\d{1,9}),?""",
)
_HEADER_WORDS = {"id", "index", "value", "pixel", "class", "category", "label", "name"}


class ClassName(NamedTuple):
    text: str
    color: int | None = None
    value: int | None = None  # if the file states it; otherwise the value is the entry's index


class ClassNameFiles:
    """The class-name files of a data set, in order of preference. Those that apply to the same labels must agree."""

    def __init__(self, index: FileIndex, configs: dict[Path, YamlConfig], paths: list[Path]) -> None:
        self.index = index
        self._names = {
            path: [ClassName(text, value=value) for value, text in config.names.items()]
            for path, config in configs.items()
            if config.names
        }
        self.paths = index.select_files([*self._names, *paths])
        self._by_directory = group_by_key((path.parent, path) for path in self.paths)
        self._chosen: dict[Path, Path] = {}
        index.metadata_files.update(paths)

    def read_names(self, path: Path) -> list[ClassName]:
        if path not in self._names:
            self._names[path] = read_class_names(self.index, path)
            _check_unique_values(path, self._names[path])
        return self._names[path]

    def find_file(self, directory: Path) -> Path | None:
        """Return the file that names the classes of the labels in `directory`."""
        if self.paths and directory not in self._chosen:
            nearest = directory if directory in self._by_directory else self._find_nearest_directory(directory)
            applicable = dict.fromkeys([nearest, directory, *directory.parents])
            paths = [path for parent in applicable for path in self._by_directory.get(parent, ())]
            self._chosen[directory] = max(paths, key=lambda path: len(self.read_names(path)))
            for path in paths:
                self._check_agreement(self._chosen[directory], path)
        return self._chosen.get(directory)

    def _find_nearest_directory(self, directory: Path) -> Path:
        layout = self.index.layout
        split = layout.parse_split(*directory.parts[layout.depth :])

        def rank_file(path: Path) -> tuple[bool, int, bool, int]:
            file_split, common_length = layout.get_split(path), count_common_prefix(path.parts[:-1], directory.parts)
            return file_split in (split, ""), common_length, file_split == split, -len(path.parts)

        return max(self.paths, key=rank_file).parent

    def _check_agreement(self, first: Path, second: Path) -> None:
        data = self.index.data
        first_names, second_names = (map_ids_to_names(self.read_names(path)) for path in (first, second))
        for class_id in sorted(first_names.keys() & second_names.keys()):
            if first_names[class_id] != second_names[class_id]:
                raise UsageError(
                    f"the class names in {data.root} disagree: class {class_id} is '{first_names[class_id]}' in "
                    f"{data.get_relative_name(first)} and '{second_names[class_id]}' in "
                    f"{data.get_relative_name(second)}. Correct or remove one of the files, or choose one with "
                    "--label-source."
                )


def _check_unique_values(path: Path, names: list[ClassName]) -> None:
    for value, texts in group_by_key((name.value, name.text) for name in dict.fromkeys(names)).items():
        if value is not None and len(texts) > 1:
            raise LabelFileError(path, f"class {value} is both '{texts[0]}' and '{texts[1]}'. Give each its own id.")


def map_ids_to_names(names: list[ClassName]) -> dict[int, str]:
    return {i if name.value is None else name.value: normalize_name(name.text) for i, name in enumerate(names)}


def read_declared_names(index: FileIndex) -> dict[Path, list[str]]:
    """Read the plain lists of names, for labels that hold names, so that an entry's index has no meaning."""
    lines = {
        p: list(filter(None, map(normalize_name, _read_lines(index, p)))) for p in index.find_by_name(PLAIN_NAME_FILES)
    }
    return {path: [name.text for name in _parse_numbered_names(lines[path])] or lines[path] for path in lines}


def read_class_names(index: FileIndex, path: Path) -> list[ClassName]:
    if path.suffix.lower() == ".json":
        return _parse_categories(index, path)
    lines = _read_lines(index, path)
    if path.suffix.lower() == ".csv":
        return _parse_table(path, list(filter(None, lines)))
    if names := _parse_numbered_names(list(filter(None, lines))):
        return names
    for file_name, pattern in _COLOR_MAP_LINES.items():
        has_colors = lines and all((match := re.fullmatch(pattern, line)) and match["r"] for line in lines)
        if has_colors or path.name.lower() == file_name:
            return _parse_color_map(path, file_name, list(filter(None, lines)))
    if "" in lines:
        advice = "Remove it if the labels do not count it, and otherwise put a name in it."
        raise LabelFileError(
            path, f"line {lines.index('') + 1} is blank, so the later class ids are ambiguous. {advice}"
        )
    if comments := [line for line in lines if line.startswith("# ")]:
        index.data.notes.append(
            f"In {index.data.get_relative_name(path)} every line is a class, and so is '{comments[0]}'."
        )
    return [ClassName(line) for line in lines if line != "__ignore__"]


def _read_lines(index: FileIndex, path: Path) -> list[str]:
    text = normalize_unicode(index.read_text(path, retain=True)).rstrip()
    return [line.strip() for line in text.replace("\r\r\n", "\n").splitlines()]  # as text mode writes \r\n on Windows


def _parse_numbered_names(lines: list[str]) -> list[ClassName]:
    """Return the names in the order of their ids if each line has both, and otherwise [].

    In '20 km/h', 'class 1' and 'iPhone 12' the number is a part of the name: the rest repeats, or it is no index.
    """
    if (
        lines
        and len(words := split_words(lines[0])) > 1
        and set(words) <= _HEADER_WORDS
        and not re.search(r"\d", lines[0])
    ):
        lines = lines[1:]
    for pattern in _NUMBERED_LINES:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        names = sorted((int(match["id"]), match["name"].strip()) for match in matches)
        ids = [class_id for class_id, _ in names]
        has_colors = any(re.search(r"\d+[ ,]+\d+", match[0]) for match in matches)
        are_indices = 0 in ids or (len(ids) > 1 and ids == list(range(1, len(ids) + 1)))
        are_ids = are_indices or all(match["separator"] != " " for match in matches)
        if are_ids and len({text for _, text in names}) == len(lines) and not has_colors:
            return [ClassName(text, value=class_id) for class_id, text in names if class_id >= 0]
    return []


def _parse_categories(index: FileIndex, path: Path) -> list[ClassName]:
    """Parse Label Studio's notes.json. A file of that name with another purpose has no names."""
    try:
        categories = index.read_json(path).content["categories"]
        return [ClassName(str(category["name"]), value=int(category["id"])) for category in categories]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []


def _parse_color_map(path: Path, file_name: str, lines: list[str]) -> list[ClassName]:
    """Parse `lines` in the syntax of CVAT's `file_name`."""
    names = []
    for line in lines:
        match = re.fullmatch(_COLOR_MAP_LINES[file_name], line)
        if match and match["r"]:
            names.append(ClassName(match["name"], _parse_color(path, match["r"], match["g"], match["b"])))
        elif line == "__ignore__" or line.startswith("#"):
            continue
        elif not match and file_name == "labelmap.txt" and ":" in line:
            raise LabelFileError(path, f"'{line}' is neither a name nor name:r,g,b::")
        else:
            names.append(ClassName(match["name"] if match else line))
    if file_name == "label_colors.txt" and not any(name.color == 0 or name.text == "background" for name in names):
        names.insert(0, ClassName("background", 0))  # CVAT counts it, but does not always list it
    return names


def _parse_table(path: Path, lines: list[str]) -> list[ClassName]:
    names = []
    delimiter = max(",;\t", key="".join(lines[:1]).count)
    try:
        for row_index, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)):
            row = [cell.strip() for cell in cells if cell.strip()]
            if len(row) == 2 and row[0].isdecimal():
                names.append(ClassName(row[1], value=int(row[0])))
            elif len(row) == 4 and all(map(str.isdecimal, row[1:])):
                names.append(ClassName(row[0], _parse_color(path, *row[1:])))
            elif row_index and row:
                expected = "a header, then a value and a name, or a name, red, green and blue, in each row"
                raise LabelFileError(path, f"it needs {expected}, and has '{lines[row_index]}'")
    except (csv.Error, ValueError) as error:
        raise LabelFileError(path, f"it cannot be read as CSV ({error})") from error
    return names


def _parse_color(path: Path, *channels: str) -> int:
    if max(map(int, channels)) > 255:
        raise LabelFileError(path, f"{', '.join(channels)} is not a color: each channel is from 0 to 255")
    return int.from_bytes(bytes(map(int, channels)), "big")
