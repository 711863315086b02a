"""The rules that find the image and class columns of a CSV file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import format_list
from .file_index import LabelFileError
from .images import SUFFIXES
from .layout import split_words
from .listing import normalize_name, normalize_unicode
from .split_columns import BOOLEANS, is_split_heading

_DELIMITERS = ",;\t| "
_PLURAL_WORDS = {"labels", "classes", "categories", "targets", "tags"}
_LABEL_WORDS = {"label", "class", "classname", "category", "target", "tag", "choice", *_PLURAL_WORDS}
_LABEL_WORDS |= {"breed", "species", "diagnosis", "dx"}
_IMAGE_WORDS = {"image", "img", "file", "filename", "photo", "picture", "imageid"}
_LABEL_QUALIFIERS = {"name", "names", "id", "idx", "index", "code", "number", "true", "ground", "truth", *_IMAGE_WORDS}
_ROW_INDEX_WORDS = {"index", "unnamed", "row"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")
_OBJECT_HEADING = re.compile(r"(?i)x_?min|^x1$|bbox|bounding|encoded_?pixels|prediction_?string|region_shape")
_MAX_PROBED_ROWS = 200


class Column(NamedTuple):
    heading: str  # '' if it has none
    position: int  # from 1
    cells: list[str]

    @property
    def name(self) -> str:
        return self.heading or f"column {self.position}"

    @property
    def is_boolean(self) -> bool:
        return all(cell.lower() in BOOLEANS for cell in self.cells)


@dataclass
class Table:
    path: Path
    delimiter: str
    image_heading: str
    image_names: list[str]
    columns: list[Column]  # the other columns, except empty ones and row indices

    def has_label_heading(self) -> bool:
        return any(_has_label_word(column.heading) for column in self.columns)

    def list_other_columns(self, requested: str | None) -> list[Column]:
        """Return the columns that are not certain to hold classes."""
        columns = self.find_columns(requested) or [c for c in self.columns if _is_label_heading(c.heading)]
        if not columns:  # among one-hot columns, 'train' is a class
            flags = [
                c for c in self.columns if c.is_boolean and (c.heading.isalpha() or not is_split_heading(c.heading))
            ]
            rows = zip(*(column.cells for column in flags), strict=True)
            columns = flags if all(sum(BOOLEANS[cell.lower()] for cell in row) == 1 for row in rows) else []
        return [column for column in self.columns if column not in columns]

    def find_columns(self, names: str | None) -> list[Column]:
        """Return the column with this name, or the columns of a comma-separated list of names."""
        by_name = {column.name.lower(): column for column in self.columns}
        keys = [normalize_name(names or "").lower()]
        keys = keys if keys[0] in by_name else [key.strip() for key in keys[0].split(",")]
        return [by_name[key] for key in keys] if all(key in by_name for key in keys) else []


class TableParser:
    """Finds a table's delimiter, image column and header, by the cells that name one of `images`."""

    def __init__(self, images: list[Path]) -> None:
        self.names = {normalize_unicode(name).lower() for path in images for name in (path.name, path.stem)}
        self.padded_names = {name.lstrip("0") or "0": name for name in self.names if name.isdecimal()}

    def parse_table(self, path: Path, text: str) -> Table | None:
        """Return None if no cell names an image."""
        scores: Counter[tuple[str, int]] = Counter()
        for delimiter in _DELIMITERS:
            probed = islice(_parse_rows(path, text, delimiter), _MAX_PROBED_ROWS)
            for position, cell in sorted({item for row in probed for item in enumerate(row)}):
                if self._match_image(cell):  # a number may be a file's name by chance
                    scores[delimiter, position] += 3 if _has_image_suffix(cell) else 1 if cell.isdecimal() else 2
        if not scores:
            return None
        # A file name with a space in it must not make the space the delimiter, so on a tie the earlier one wins.
        (delimiter, position), best_score = scores.most_common(1)[0]
        rows = [row for row in _parse_rows(path, text, delimiter) if any(row)]
        width = max(map(len, rows))
        if width * len(rows) > 20 * len(text) + 10**6:
            raise LabelFileError(path, f"one row has {width} cells, and most have far fewer. Is a line break missing?")
        rows = [row + [""] * (width - len(row)) for row in rows]
        if any(row[position].isdecimal() for row in rows):
            candidates = [i for i in range(width) if 2 * scores[delimiter, i] > best_score]
            position = _choose_numeric_image_column(path, rows, candidates)

        first = next(
            i for i, row in enumerate(rows) if _has_image_suffix(row[position]) or self._match_image(row[position])
        )
        headers = [i for i in range(first) if rows[i][position] and any(map(_has_label_word, rows[i]))]
        start = headers[-1] + 1 if headers else first
        header, rows = rows[start - 1] if start else [""] * width, [row for row in rows[start:] if row[position]]
        columns = [Column(header[i], i + 1, [row[i] for row in rows]) for i in range(width)]
        images = columns.pop(position)
        if start and position and _is_row_index(columns[0]):
            del columns[0]
        names = [self._match_image(cell) or cell for cell in images.cells]
        return Table(path, delimiter, images.name, names, [column for column in columns if any(column.cells)])

    def _match_image(self, cell: str) -> str:
        """Return `cell` if it names an image, with any leading zeros that a spreadsheet has removed; or else ''."""
        return cell if re.split(r"[/\\]", cell)[-1].lower() in self.names else self.padded_names.get(cell, "")


def extract_labels(table: Table, requested: str | None, needs_heading: bool) -> tuple[list[str], list[str]]:
    """Return the names of the class columns and each row's class, which is '' if the row has none."""
    columns = table.find_columns(requested) or _choose_label_columns(table, needs_heading)
    if len(columns) == 1:
        labels = _strip_decimal_zeros(table.path, columns[0].cells)
        is_multiple = _find_multiple_labels(table, columns[0])
    elif all(column.is_boolean for column in columns):
        marked = [[c.name for c in columns if BOOLEANS[c.cells[i].lower()]] for i in range(len(table.image_names))]
        labels, is_multiple = [", ".join(names) for names in marked], [len(names) > 1 for names in marked]
    else:
        raise LabelFileError(table.path, "several columns of classes must each hold only 0 and 1")
    rows = zip(table.image_names, labels, is_multiple, strict=True)
    if several := [f"{image} ({label})" for image, label, multiple in rows if multiple]:
        raise LabelFileError(table.path, format_several_labels(several))
    return [column.name for column in columns], labels


def format_several_labels(examples: list[str]) -> str:
    return (
        f"it gives several labels to {format_list(examples)}, and a classifier learns one class per image. Keep one "
        "label, or join them into one name with '_'."
    )


def _choose_label_columns(table: Table, needs_heading: bool) -> list[Column]:
    """Return the column with a heading for classes; or else all columns, if there is one or they are one-hot."""
    columns = table.columns
    if geometry := [column.heading for column in columns if _OBJECT_HEADING.search(column.heading)]:
        advice = "Export them as COCO, Pascal VOC or YOLO."
        raise LabelFileError(
            table.path, f"it holds boxes or masks ('{geometry[0]}'), which CSV is not read for. {advice}"
        )
    if not columns:
        raise LabelFileError(table.path, "it names images, but no classes. Put them in a column named 'label'.")
    is_one_hot = len(columns) > 1 and all(column.heading and column.is_boolean for column in columns)
    headed = [column for column in columns if _is_label_heading(column.heading)]
    if needs_heading and not headed and not is_one_hot:  # it will be compared with the class directories
        headed = [column for column in columns if _has_label_word(column.heading)][:1]
    are_equivalent = {len(set(c.cells)) for c in headed} == {len(set(zip(*(c.cells for c in headed), strict=True)))}
    if are_equivalent:
        return [min(headed, key=lambda column: all(map(str.isdecimal, column.cells)))]  # a name, not its id
    if not needs_heading and (len(columns) == 1 or (is_one_hot and not headed)):
        return columns
    names = format_list((repr(column.name) for column in headed or columns), 10)
    raise LabelFileError(table.path, f"the class could be in {names}. Choose a column with --label-source.")


def _strip_decimal_zeros(path: Path, labels: list[str]) -> list[str]:
    """Convert '1.0' to '1': pandas writes integers like that if a cell is empty."""
    decimals = {label for label in labels if re.fullmatch(r"-?\d+[.,]\d+", label)}
    if all(label[-2:] in (".0", ",0") for label in decimals):
        return [label[:-2] if label in decimals else label for label in labels]
    if len(decimals) > max(3, len(labels) / 4):
        raise LabelFileError(path, f"its labels, such as {min(decimals)}, are measurements, and not classes.")
    return labels


def _find_multiple_labels(table: Table, column: Column) -> list[bool]:
    """Whether each row has several labels. 'golden retriever' and 'tench, Tinca tinca' are single names."""
    labels = set(column.cells) - {""}
    lists = {label for label in labels if re.search(r"[^;|][;|]+ ?[^;| ]|\[.+,.+\]\}?$", label)}
    is_plural = not _PLURAL_WORDS.isdisjoint(split_words(column.heading))
    for separator in (r" ?[,/+] ?", " "):
        parts_by_label = {label: re.split(separator, label) for label in labels}
        uses = Counter(part for parts in parts_by_label.values() for part in set(parts))
        for label, parts in parts_by_label.items():
            all_are_labels = all(part in labels or part.isdecimal() for part in parts)
            all_recur = is_plural and all(uses[part] > 1 for part in parts)
            lists_a_label = "," in label and separator != " " and not labels.isdisjoint(parts)
            if len(parts) > 1 and (all_are_labels or all_recur or lists_a_label):
                lists.add(label)
    # An unquoted second label, or second word between spaces, overflows into a column without a heading.
    unheaded = [c for c in table.columns if column.heading and not c.heading and c.position > column.position]
    overflows = {
        i for c in unheaded for i, cell in enumerate(c.cells) if cell in labels or (cell and table.delimiter == " ")
    }
    return [cell in lists or i in overflows for i, cell in enumerate(column.cells)]


def _choose_numeric_image_column(path: Path, rows: list[list[str]], candidates: list[int]) -> int:
    """If images are named by numbers, row indices and class ids name them too, and the heading decides."""
    first = next((i for i, row in enumerate(rows) if any(row[position].isdecimal() for position in candidates)), 0)
    words = {i: set(split_words(rows[first - 1][i])) if first else set() for i in candidates}
    candidates = [i for i in candidates if not words[i] & _LABEL_WORDS] or candidates
    for keywords in (_IMAGE_WORDS, {"id"}):
        candidates = [i for i in candidates if words[i] & keywords] or candidates
    candidates = [i for i in candidates if words[i] - _ROW_INDEX_WORDS] or candidates
    if any(len({row[i].lstrip("0") for i in candidates}) > 1 for row in rows[first:]):
        positions = format_list(i + 1 for i in candidates)
        raise LabelFileError(
            path, f"the numbers in its columns {positions} all name images. Name the right one 'image'."
        )
    return candidates[0]


def _is_row_index(column: Column) -> bool:
    """Whether `column` is the index that pandas and R write."""
    are_unique_integers = all(map(str.isdecimal, column.cells)) and len(set(column.cells)) == len(column.cells)
    return are_unique_integers and set(split_words(column.heading)) <= _ROW_INDEX_WORDS


def _parse_rows(path: Path, text: str, delimiter: str) -> Iterator[list[str]]:
    try:
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True):
            yield ["" if _SPREADSHEET_ERROR.fullmatch(cell) else normalize_name(cell) for cell in row]
    except csv.Error as error:
        raise LabelFileError(path, f"it cannot be read as CSV ({error}). Is a quotation mark left open?") from error


def _has_image_suffix(cell: str) -> bool:
    return "." in cell and f".{cell.rpartition('.')[2].lower()}" in SUFFIXES


def _has_label_word(heading: str) -> bool:
    words = split_words(heading)
    return len(words) < 4 and not _LABEL_WORDS.isdisjoint(words)


def _is_label_heading(heading: str) -> bool:
    """Whether `heading` is like 'class_name', and unlike 'license_category' or 'target spot'."""
    return _has_label_word(heading) and set(split_words(heading)) <= _LABEL_WORDS | _LABEL_QUALIFIERS
