"""The choice of a font, against the character maps that FreeType reads for matplotlib."""

from pathlib import Path

import matplotlib
import pytest
from matplotlib.ft2font import FT2Font

from coatformer.visualization import fonts

BUNDLED_FONTS = sorted(Path(matplotlib.get_data_path(), "fonts/ttf").glob("STIXGeneral*.ttf"))


@pytest.mark.parametrize("text", ["cat", "Käfer", "кошка", "ℊ", "猫"])
def test_font_has_the_characters_if_any_installed_font_does(monkeypatch, text):
    monkeypatch.setattr(fonts, "_list_installed_fonts", lambda: BUNDLED_FONTS)
    fonts._find_font_path.cache_clear()
    path = fonts._find_font_path(frozenset(text))
    fonts._find_font_path.cache_clear()
    assert all(FT2Font(path).get_char_index(ord(character)) for character in text) == (text != "猫")
    assert (path.name == "DejaVuSans.ttf") == (text != "ℊ")
