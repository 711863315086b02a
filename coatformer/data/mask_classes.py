"""Inference of the classes of masks from their values, their palettes and a class-name file."""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

from ..errors import UsageError, format_list
from . import mask_checks
from .class_names import ClassName
from .description import DataSet, Labels
from .mask_checks import Masks
from .mask_statistics import MaskStatistics, is_gray
from .masks import IGNORE_INDEX, TRANSPARENT, format_mask_value

VOC_VOID = 0xE0E0C0  # the color of value 255 in Pascal VOC's palette
_WHITE_16_BIT = 65535
_MIN_GRAY_STEP = 16  # gray levels this far apart were chosen for display, and are not class indices
_VOID_NAME = re.compile("unlabel|void|ignore", re.IGNORECASE)
_BACKGROUND_NAME = re.compile(f"{_VOID_NAME.pattern}|background|unknown|^(bg|none|other)$", re.IGNORECASE)


def infer_mask_labels(
    data: DataSet, masks: Masks, class_names: list[ClassName], file: Path | None, void_values: set[int]
) -> Labels:
    """`class_names` were read from `file`, and `void_values` are unlabeled in this format."""
    statistics = list(masks.values())
    by_color = _matches_color_map(statistics, class_names) or needs_color_lookup(statistics)
    mask_values = {value for mask in statistics for value in mask.get_values(by_color)}
    unlabeled = {value for value in mask_values if value < 0 or value in void_values}
    mask_values -= unlabeled
    ignore = data.labels.ignore
    if by_color:
        mask_checks.check_consistent_mode(data, masks)
        names = map_values_to_names(class_names, mask_values, None, by_color)
        mask_values -= {VOC_VOID} - set(names)
        order = list(dict.fromkeys([*names, *_sort_values(mask_values)]))
        if ignore not in (None, IGNORE_INDEX) and not 0 <= ignore < len(order):
            raise UsageError(f"for color masks --ignore-index is a class index, from 0 to {len(order) - 1}")
        ignore = None if ignore in (None, IGNORE_INDEX) else order[ignore]
    else:
        ignore = _infer_ignore_index(data, mask_values, class_names) if ignore is None else ignore
        names = map_values_to_names(class_names, mask_values, ignore, by_color)
    values = [value for value in dict.fromkeys([*names, *_sort_values(mask_values)]) if value != ignore]
    unnamed = [format_mask_value(value, by_color) for value in values if value not in names]

    if file and class_names and not names:
        reason = "color masks need a labelmap.txt with colors" if by_color else "the masks hold two values"
        data.notes.append(f"The {len(class_names)} names in {data.get_relative_name(file)} are not used: {reason}.")
    elif not by_color and ignore == 0 and class_names and class_names[0].value is None and min(names, default=0) == 1:
        data.notes.append(f"As 0 is unlabeled, the first class name, '{class_names[0].text}', is that of value 1.")
    if len(values) > IGNORE_INDEX:
        data.problems.append(
            f"the masks hold {len(values)} different values, and the limit is {IGNORE_INDEX} classes. Were they "
            "smoothed, or resized with interpolation, or are they instance ids?"
        )
    elif mask_checks.check_not_interpolated(data, masks, by_color, names, ignore):
        if not by_color and data.labels.ignore is None and 255 not in names:
            mask_checks.check_not_binary(data, masks)
        if file and names and unnamed:
            first_name = f"Its first name is for the value {format_mask_value(next(iter(names)), by_color)}."
            advice = "Add the missing names, or pass --ignore-index for a value that means unlabeled."
            data.add_problem(file, f"it has no name for {format_list(unnamed)}. {first_name} {advice}")
        elif len(values) < 2:
            only = format_list(unnamed or names.values()) or ignore
            data.problems.append(f"a segmenter needs two or more classes, and the masks hold only {only}")
        if unnamed:
            mask_checks.check_not_instance_ids(data, masks, by_color, values)
    if ignored := sorted(value for value in mask_values | unlabeled if value == ignore or value in unlabeled):
        described = format_list(format_mask_value(value, by_color) for value in ignored)
        data.notes.append(f"Pixels of value {described} are unlabeled, and are ignored.")

    texts = [names.get(value) or format_mask_value(value, by_color) for value in values]
    return Labels(texts, values, ignore, by_color, None if by_color else _build_palette(statistics, values))


def map_values_to_names(
    class_names: list[ClassName], mask_values: set[int], ignore: int | None, by_color: bool
) -> dict[int, str]:
    """Return the class name of each value, for masks that hold `mask_values`. Empty if the names do not apply."""
    texts = [name.text for name in class_names]
    explicit = {name.value: name.text for name in class_names if name.value is not None}
    if by_color:
        names = {name.color: name.text for name in class_names if name.color is not None}
        if TRANSPARENT in mask_values and not names and len(texts) == len(mask_values) == 2:
            names = dict(zip(_sort_values(mask_values), texts, strict=True))
    elif explicit.keys() >= mask_values - {ignore} or (explicit and ignore is not None):
        names = explicit
    elif levels := [v for v in (mask_values, mask_values - {ignore}) if _are_named_gray_levels(v, class_names)]:
        names = dict(zip(sorted(levels[0]), texts, strict=True))
    elif ignore is None:
        names = {}
    else:
        names = dict(enumerate(texts, int(ignore == 0 and bool(texts) and not _BACKGROUND_NAME.search(texts[0]))))
    counts = Counter(text for value, text in names.items() if value != ignore)
    return {value: f"{text} ({value})" if counts[text] > 1 else text for value, text in names.items()}


def needs_color_lookup(statistics: list[MaskStatistics]) -> bool:
    """Whether colors identify the classes. Indices do only if all palettes agree, which a PNG optimizer breaks."""
    if any(mask.values is None for mask in statistics):
        return True
    entries = _collect_palette_entries(statistics)
    if all(is_gray(color) for _, color in entries):  # then the files without a palette have to agree as well
        entries = {pair for mask in statistics for pair in zip(mask.values or [], mask.colors, strict=True)}
        if len({color for _, color in entries}) < len(entries) and not all(mask.has_palette for mask in statistics):
            return True
    colors = defaultdict(set)
    for index, color in entries:
        colors[index].add(color)
    return any(len(index_colors) > 1 for index_colors in colors.values())


def _infer_ignore_index(data: DataSet, mask_values: set[int], class_names: list[ClassName]) -> int | None:
    """Return the white value if the masks hold class indices, and None if white is a class among gray levels."""
    white = _WHITE_16_BIT if _WHITE_16_BIT in mask_values else IGNORE_INDEX
    explicit = [name.text for name in class_names if name.value == white]
    if white not in mask_values and not (explicit and len(class_names) == 2):  # binary masks may all be empty
        return white
    if explicit:
        return white if _VOID_NAME.search(explicit[0]) else None
    if mask_values == {0, white}:
        data.notes.append(f"The masks hold only 0 and {white}, so these are two classes and no pixel is ignored.")
        return None
    if _are_named_gray_levels(mask_values, class_names):
        return white if _VOID_NAME.search(class_names[-1].text) else None
    steps = [high - low for low, high in pairwise(sorted(mask_values))]
    if not class_names and min(steps, default=0) >= _MIN_GRAY_STEP:
        data.notes.append(f"Each gray level is a class. If {white} means unlabeled, pass --ignore-index {white}.")
        return None
    return white


def _are_named_gray_levels(levels: set[int], class_names: list[ClassName]) -> bool:
    """Whether there is a name for each level, and the levels cannot be the names' indices."""
    return len(levels) == len(class_names) > 1 and all(level == 0 or level > len(class_names) for level in levels)


def _matches_color_map(statistics: list[MaskStatistics], class_names: list[ClassName]) -> bool:
    """Whether the masks have a label map's colors, and no palette indices that say the same."""
    colors = [name.color for name in class_names]
    if not all(set(mask.colors) <= set(colors) for mask in statistics):
        return False
    entries = _collect_palette_entries(statistics)
    return not entries or any(colors[index : index + 1] != [color] for index, color in entries)


def _sort_values(values: set[int]) -> list[int]:
    """Sort in ascending order, with the transparent background first."""
    return sorted(values, key=lambda value: (value != TRANSPARENT, value))


def _collect_palette_entries(statistics: list[MaskStatistics]) -> set[tuple[int, int]]:
    """Return each (index, color) that a palette mask uses."""
    return {
        pair for mask in statistics if mask.has_palette for pair in zip(mask.values or [], mask.colors, strict=True)
    }


def _build_palette(statistics: list[MaskStatistics], values: list[int]) -> list[int] | None:
    colors = dict(_collect_palette_entries(statistics))
    return [colors.get(value, 0) for value in values] if colors and max(values, default=0) < 256 else None
