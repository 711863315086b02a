"""`coatformer check`."""

from pathlib import Path

import data_sets
from PIL import Image


def test_contact_sheet_overwrites_no_file(cli):
    data_sets.write_class_directories("cats")
    Path("cats.jpg").write_text("mine")
    for _ in range(2):
        status, printed, _ = cli("check", "cats", "--out", ".")
        assert status == 0 and "cats_2.jpg" in printed
    assert Path("cats.jpg").read_text() == "mine" and Image.open("cats_2.jpg").format == "JPEG"
