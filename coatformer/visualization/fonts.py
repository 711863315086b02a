"""Finding a font that has a text's characters, with Pillow alone."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from PIL import ImageFont

_DEFAULT_FONT = "DejaVuSans.ttf"
_FONT_DIRECTORIES = (
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("$WINDIR/Fonts", "$LOCALAPPDATA/Microsoft/Windows/Fonts"),
)
_NONCHARACTER = "\U0010ffff"  # which every font draws as its glyph for missing characters
_PROBE_SIZE = 16


@functools.lru_cache(256)
def find_font(characters: frozenset[str], size: int) -> ImageFont.FreeTypeFont:
    """Return DejaVu Sans, or Pillow's own font where that is missing, or else one that has all `characters`."""
    return _load_font(_find_font_path(characters), size)


@functools.lru_cache(1024)
def _find_font_path(characters: frozenset[str]) -> Path | None:
    for path in _list_font_paths():
        with suppress(OSError):  # a damaged font, or one of bitmaps in other sizes
            if all(_has_character(path, character) for character in characters):
                return path
    return next(_list_font_paths())


def _list_font_paths() -> Iterator[Path | None]:
    """In order of preference. None is Pillow's own font."""
    if (spec := find_spec("matplotlib")) and spec.origin:  # it ships the default font, and takes long to import
        yield from Path(spec.origin).parent.glob(f"mpl-data/fonts/ttf/{_DEFAULT_FONT}")
    yield from (path for path in _list_installed_fonts() if path.name == _DEFAULT_FONT)
    yield None
    yield from _list_installed_fonts()


@functools.cache
def _list_installed_fonts() -> list[Path]:
    directories = (Path(os.path.expanduser(os.path.expandvars(directory))) for directory in _FONT_DIRECTORIES)
    paths = (path for directory in directories for path in sorted(directory.rglob("*.[oOtT][tT][cCfF]")))
    return [path for path in paths if "LastResort" not in path.name]  # which has a placeholder for each character


@functools.cache
def _has_character(path: Path | None, character: str) -> bool:
    font = _load_font(path, _PROBE_SIZE)
    return bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))


def _load_font(path: Path | None, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size) if path else cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
