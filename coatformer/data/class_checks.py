"""Checks for one class that was entered under several names."""

import re
from collections import Counter
from collections.abc import Collection

from ..errors import format_list
from .description import DataSet, count_classes
from .listing import group_by_key

_NUMBERED_NAME = re.compile(r"(.*\D)(\d{1,9})")
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[ _-](?=[^\W\d_])")
_MAX_SYMBOL_LENGTH = 2  # case is significant in letters and symbols, such as 'a' and 'A', or 'Co' and 'CO'


def check_name_variants(data: DataSet) -> None:
    """Report class names that differ only in case or in the separator between words."""
    names = [name for name in sorted(count_classes(data.train + data.val)) if len(name) > _MAX_SYMBOL_LENGTH]
    for variants in group_by_key((_WORD_SEPARATOR.sub("", name.strip()).casefold(), name) for name in names).values():
        if len(variants) > 1:
            data.add_ambiguity(
                f"the classes {format_list(map(repr, variants))} differ only in case or spacing. Use one spelling if "
                "they are one class, and more distinct names if they are not."
            )


def check_numbered_instances(data: DataSet, declared_names: Collection[str]) -> None:
    """Report object labels such as cell1, cell2 and cell3 whose numbers count instances, unless they are declared."""
    numbers_by_prefix: dict[str, list[list[int]]] = {}  # for each prefix, a list per image
    names_by_prefix: dict[str, set[str]] = {}
    names = [name for name in data.labels.names if name not in declared_names]
    matches = {name: match for name in names if (match := _NUMBERED_NAME.fullmatch(name))}
    for sample in data.train + data.val if matches else ():
        for prefix, same in group_by_key((matches[n][1], n) for n in sample.classes if n in matches).items():
            numbers_by_prefix.setdefault(prefix, []).append(sorted(int(matches[name][2]) for name in same))
            names_by_prefix.setdefault(prefix, set()).update(same)
    for prefix, per_image in numbers_by_prefix.items():
        uses = Counter(number for numbers in per_image for number in numbers)
        first = min(uses)
        consecutive_count = sum(numbers == list(range(first, first + len(numbers))) for numbers in per_image)
        counts_per_image = len(set(map(len, per_image))) > 1 and consecutive_count >= 0.9 * len(per_image)
        counts_per_data_set = len(uses) > 7 and max(uses.values()) == 1
        if len(per_image) > 2 and len(uses) > 1 and (counts_per_image or counts_per_data_set):
            data.add_ambiguity(
                f"the labels {format_list(sorted(names_by_prefix[prefix]))} look like numbered objects of the one "
                f"class '{prefix.rstrip(' _-#.')}'. Remove the numbers, or list them in a classes.txt if they are "
                "classes."
            )
