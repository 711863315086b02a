"""The data directories that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def find_shipped_directory(name: str) -> Path:
    """The directory is inside the package in a wheel, and beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name
