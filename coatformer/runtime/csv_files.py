"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

# A spreadsheet evaluates a cell that starts with one of these signs. Where the locale's delimiter is a semicolon or
# a tab, it ignores our quotation marks, so a cell can also start after one of those, or after a line break.
_FORMULA_START = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@＝＋－＠])')


def encode_csv(rows: Iterable[Iterable[str | float | None]]) -> bytes:
    """Return `rows` as UTF-8. Text that would be a formula gets a leading apostrophe, and None is an empty cell.

    Unless the content is ASCII, it starts with a byte order mark, without which Excel assumes a legacy encoding.
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [_FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    text = buffer.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")
