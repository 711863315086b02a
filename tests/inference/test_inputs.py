"""Files whose content the model would not see are reported, and the others are predicted."""

import numpy as np
from PIL import Image
from runs import STORED

from coatformer import api


def test_12_bit_values_and_further_pages_are_reported():
    gray = np.asarray(Image.open(STORED / "input.png").convert("L"), np.uint16)
    Image.fromarray(gray * 16).save("12_bit.png")
    Image.fromarray(gray * 257).save("16_bit.png")
    page = Image.open(STORED / "input.png")
    page.save("pages.tif", save_all=True, append_images=[page, page])
    summary = api.predict(STORED / "classify", ["12_bit.png", "16_bit.png", "pages.tif"], "out")
    assert [record["file"] for record in summary.records] == ["16_bit.png"]
    assert "nearly black" in summary.unreadable[0] and "3 pages" in summary.unreadable[1]
