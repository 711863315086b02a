"""Images with a CSV file that gives each one's class. `table_columns` decides which column is which."""

from collections import Counter
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ...errors import UsageError, format_list
from ..description import Sample
from ..file_index import LabelFileError
from ..layout import LABEL_WORDS, split_words
from ..listing import group_by_key
from ..split_columns import parse_split_columns
from ..table_columns import Table, TableParser, extract_labels, format_several_labels
from .classification import ClassificationFormat

_SCORE_WORDS = {"score", "confidence", "conf", "probability", "prob", "proba"}


class Row(NamedTuple):
    file: Path
    image: str
    label: str
    split: str
    heading: str  # of the label's column


class LabelTable(ClassificationFormat):
    """The items are `Sample`s."""

    name, description = "csv", "a CSV file of labels"

    def detect(self) -> bool:
        """Whether tables give classes to the images, other than by repeating their class directories."""
        paths = [path for path in self.index.find_by_suffix(".csv", ".tsv") if "submission" not in path.name.lower()]
        self.select_label_files(paths)
        self.rows: list[Row] = []
        self.sources: list[str] = []
        self.requested_column = ""
        if not paths or self.data.options.label_source == "directories":
            return False
        self.exclude_prediction_files(self.index.has_class_directories)
        parser, tables, errors = TableParser(self.images), list[Table](), list[LabelFileError]()
        for path in self.label_files:
            try:
                tables += filter(None, [parser.parse_table(path, self.index.read_text(path))])
            except LabelFileError as error:
                errors.append(error)
        requested = (self.data.options.label_source or "").removeprefix(f"{self.name}:")
        with_requested = [table for table in tables if table.find_columns(requested)]
        self.requested_column = requested if with_requested else ""
        tables = with_requested or [table for table in tables if table.has_label_heading()] or tables
        self.scored_files = {table.path for table in tables if _has_score_column(table)}
        for table in tables:
            try:
                self._add_rows(table, requested)
            except LabelFileError as error:
                errors.append(error)
        self._report_errors(errors)
        self.label_files = list(dict.fromkeys(row.file for row in self.rows))
        self.index.metadata_files.update(self.label_files)
        return bool(self.rows) and (self.is_selected() or not self._repeats_class_directories())

    def is_selected(self) -> bool:
        return bool(self.requested_column) or super().is_selected()

    def get_source_name(self) -> str:
        return f"{self.name}:{self.requested_column}" if self.requested_column else self.name

    def describe_source(self) -> str:
        return format_list(self.sources, 3)

    def list_splits(self) -> dict[str, list[Sample]]:
        if not all(map(self.layout.get_file_split, self.label_files)):  # one table per split is no merge
            self.report_merged_predictions({path: path in self.scored_files for path in self.label_files})
        labels: dict[Path, dict[str, None]] = {}
        assignments: dict[tuple[str, Path], None] = {}
        for (file, split), rows in group_by_key(((row.file, row.split), row) for row in self.rows).items():
            finder, directory_split = self.index.finder, self._get_directory_split(split)
            names = {str(i): row.image for i, row in enumerate(rows)}
            if split == "test":  # its images are often a separate download
                names = {i: name for i, name in names.items() if finder.find_images(name, file, directory_split)}
            elif not split and any(finder.find_images(row.image, file)[1:] for row in rows[:200]):
                directory_split = "train"  # the table is for train/, and test/ has the same file names
            for i, path in finder.resolve_names(names, file, directory_split):
                labels.setdefault(path, {})[rows[int(i)].label] = None
                assignments[split or self.layout.get_split(path), path] = None
        if several := [
            f"{self.data.get_relative_name(path)} ({format_list(names)})"
            for path, names in labels.items()
            if len(names) > 1
        ]:
            raise LabelFileError(self.rows[0].file, format_several_labels(several))
        return group_by_key((split, Sample(path, list(labels[path]))) for split, path in assignments)

    def list_images(self, items: list[Sample]) -> list[Path]:
        return [sample.path for sample in items]

    def read_samples(self, items: list[Sample]) -> list[Sample]:
        return sorted(items, key=lambda sample: (sample.classes, sample.path))  # the order of class directories

    def _get_directory_split(self, split: str) -> str:
        """Return the split whose directory has the images of `split`. A column may subdivide the one of training."""
        has_directory = split in self.layout.splits
        return split if has_directory or not split else "train"

    def _add_rows(self, table: Table, requested: str | None) -> None:
        file_split = self.layout.get_file_split(table.path)
        columns = {column.name: column.cells for column in table.list_other_columns(requested)}
        split_headings, splits = parse_split_columns(columns, file_split)
        self.report_ambiguous_splits(table.path, split_headings.values())
        table.columns = [column for column in table.columns if column.name not in split_headings]
        if not table.columns and (file_split or split_headings):  # `find_split_files` reports it
            return
        needs_heading = self.index.has_class_directories and not super().is_selected()
        label_headings, labels = extract_labels(table, requested, needs_heading)
        self.rows += [
            Row(table.path, image, label, split or file_split, ",".join(label_headings))
            for image, label, split in zip_longest(table.image_names, labels, splits, fillvalue="")
            if label
        ]
        roles = [f"images in '{table.image_heading}'", f"classes in {format_list(map(repr, label_headings))}"]
        roles += [f"splits in {format_list(map(repr, split_headings))}"] if splits else []
        self.sources.append(f"{self.data.get_relative_name(table.path)} ({', '.join(roles)})")

    def _report_errors(self, errors: list[LabelFileError]) -> None:
        """Raise the error of a table that the labels depend on. Other tables may have another purpose."""
        for error in errors:
            is_required = self.layout.parse_split(error.path.stem) in ("train", "val")
            if not self.rows:
                has_label_name = error.path.is_file() and not LABEL_WORDS.isdisjoint(split_words(error.path.stem))
                is_required |= has_label_name or not self.index.has_class_directories or self.is_selected()
            if is_required:
                raise error
            self.data.notes.append(f"Not used: {self.data.get_relative_name(error.path)}, because {error.reason}")

    def _repeats_class_directories(self) -> bool:
        """Whether the rows add nothing to the class directories. Raise an error if they contradict them."""
        if not self.index.has_class_directories:
            return False
        find_images, layout = self.index.finder.find_images, self.layout
        matches = [(row, find_images(row.image, row.file, self._get_directory_split(row.split))) for row in self.rows]
        resolved = [(row, paths[0]) for row, paths in matches if len(paths) == 1]
        directory_names = {names[-1] for names in layout.image_directories if names}
        conflicts = [(row, path) for row, path in resolved if path.parent.name != row.label in directory_names]
        pairs = Counter((row.label, path.parent.name) for row, path in resolved)
        same_classes = len(pairs) == len({label for label, _ in pairs}) == len({name for _, name in pairs})
        is_sparse = len(resolved) < len(self.images) / 3
        if same_classes and not conflicts:
            return all(row.split in ("", layout.get_split(path)) for row, path in resolved)
        if self.data.is_resumed:
            return is_sparse or same_classes
        row, path = (conflicts or resolved)[0]
        # Directories that are unrelated to an explicit label are batches, such as the days of a recording.
        if conflicts or is_sparse or {"label", "class"}.isdisjoint(split_words(row.heading)[:1]) or _are_related(pairs):
            raise UsageError(
                f"{row.file} and the class directories disagree: it gives {self.data.get_relative_name(path)} the "
                f"class '{row.label}'. Pass --label-source '{row.heading}' to use that column, or --label-source "
                "directories."
            )
        return False


def _has_score_column(table: Table) -> bool:
    return any(_SCORE_WORDS.intersection(split_words(column.heading)) for column in table.columns)


def _are_related(pairs: Counter[tuple[str, str]]) -> bool:
    """Whether either element of the counted `pairs` determines the other in 80% of the cases."""
    max_counts = ({pair[side]: count for pair, count in reversed(pairs.most_common())} for side in (0, 1))
    return any(sum(counts.values()) >= 0.8 * pairs.total() for counts in max_counts)
