"""The splits that the columns of a table, or the fields of a COCO file's images, assign."""

from ..errors import format_list
from .layout import assign_splits, ends_in_split_word, parse_split, split_words

BOOLEANS = dict.fromkeys(["1", "1.0", "true", "yes"], True) | dict.fromkeys(["0", "0.0", "false", "no", ""], False)
_ABBREVIATIONS = {"tr": "train", "trn": "train", "va": "val", "vl": "val", "te": "test", "ts": "test", "tst": "test"}
_SPLIT_HEADING_WORDS = {"split", "splits", "partition", "fold", "folds", "kfold", "holdout"}
_WEAK_HEADING_WORDS = {"set", "subset", "dataset", "usage", "phase"}  # as in 'usage: casual', they have other meanings
_FILLER_WORDS = {"is", "in", "for", "or", "use", "used", "flag", "image", "data", "set"}


def is_split_heading(heading: str) -> bool:
    """Whether `heading` is like 'partition', 'cv_fold' or 'is_test', and unlike 'test_result'."""
    words = set(split_words(heading)) - _FILLER_WORDS
    return bool(words) and (all(map(parse_split, words)) or not _SPLIT_HEADING_WORDS.isdisjoint(words))


def may_be_split_heading(heading: str) -> bool:
    return is_split_heading(heading) or not _WEAK_HEADING_WORDS.isdisjoint(split_words(heading))


def parse_split_columns(columns: dict[str, list[str]], file_split: str) -> tuple[dict[str, str], list[str]]:
    """Interpret `columns`, which maps each heading to its cells, in a file whose path indicates `file_split`.

    Returns:
        The headings of the split columns, each with the reason why it is ambiguous, or '' if it was read.
        Each row's split, or ''. The list is empty if no column was read.
    """
    headings: dict[str, str] = {}
    splits_by_heading, flagged_splits = {}, set()
    for heading, cells in columns.items():
        values = set(cells) - {""}
        are_codes = len(values) <= 3 and all(len(value.removesuffix(".0")) < 2 for value in values)
        if splits := _parse_flags(heading, cells):
            flagged_splits.add(parse_split(heading))
        if splits := splits or _parse_split_names(heading, cells):
            splits_by_heading[heading] = splits
        elif len(set(cells)) > 1 and (is_split_heading(heading) or (are_codes and may_be_split_heading(heading))):
            headings[heading] = (
                f"'{heading}' seems to assign splits, and it is unknown which of its values "
                f"({format_list(sorted(values))}) are for training. Replace them with train, val and test"
            )
    rows = [set(row) - {""} for row in zip(*splits_by_heading.values(), strict=True)]
    names, reason = format_list(map(repr, splits_by_heading)), ""
    if any(len(row) > 1 for row in rows):
        reason = f"{names} give different splits. Keep one"
    elif file_split in ("val", "test") and {"train"} in rows:
        reason = f"its path indicates the {file_split} split, and {names} the training split. Rename it"
    default = ""  # for a row without a flag
    if file_split in ("", "train") and flagged_splits - {"test"}:
        default = next((split for split in ("train", "val") if split not in flagged_splits), "test")
    return headings | dict.fromkeys(splits_by_heading, reason), [min(row, default=default) for row in rows]


def _parse_flags(heading: str, cells: list[str]) -> list[str]:
    """Return each cell's split for a boolean column such as 'is_test', and otherwise []."""
    split = parse_split(heading)
    if not (split and is_split_heading(heading) and all(cell.lower() in BOOLEANS for cell in cells)):
        return []
    splits = [split if BOOLEANS[cell.lower()] else "" for cell in cells]
    may_mean_correct = "valid" in split_words(heading) and 2 * splits.count("") < len(splits)
    return [] if may_mean_correct else splits


def _parse_split_names(heading: str, cells: list[str]) -> list[str]:
    """Return each cell's split if most of `cells` name one, or any does under a heading for splits; or else []."""
    values = set(cells) - {""}
    by_value = assign_splits(values)
    expanded = {value: split or _ABBREVIATIONS.get(value.lower(), "") for value, split in by_value.items()}
    is_declared = may_be_split_heading(heading)
    if is_declared or all(expanded.values()):
        by_value = expanded
    splits = [by_value.get(cell, "") for cell in cells]
    are_all_names = all(map(ends_in_split_word, values))
    are_most_names = len(set(splits) - {""}) > 1 and 2 * splits.count("") <= len(splits)
    return splits if any(splits) and (is_declared or are_all_names or are_most_names) else []
