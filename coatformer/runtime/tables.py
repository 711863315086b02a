"""Tables that read well in a terminal and on a Markdown page."""

import re
from collections.abc import Sequence


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column holds a user's names, and goes in as code so that it stays text. The others are set right."""
    cells = [header, *([_code(row[0]), *row[1:]] for row in rows)]
    first, *widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in cells]
    lines.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text else ""
    return fence + space + " ".join(text.split()).replace("|", r"\|") + space + fence
