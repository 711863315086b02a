"""The check names the images whose boxes are probably wrong."""

import data_sets
import pytest

from coatformer import api
from coatformer.data import objects

CLEAN = [("cat", (2, 2, 12, 12)), ("dog", (3, 4, 14, 14))]


def write_voc(root, stem, boxes):
    data_sets.write_noise_image(f"{root}/{stem}.png")
    box_xml = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    content = "".join(f"<object><name>{name}</name>{box_xml.format(*box)}</object>" for name, box in boxes)
    data_sets.save_text(f"{root}/{stem}.xml", f"<annotation>{content}</annotation>")


@pytest.mark.parametrize(
    ("box", "defect", "kept_box"),
    [
        ((30, 10, 70, 20), objects.FAR_OUTSIDE, [30, 10, 40, 10]),
        ((100, 100, 120, 120), objects.FAR_OUTSIDE, None),
        ((30, 25, 20, 15), objects.INVERTED, [20, 15, 10, 10]),
        ((20, 15, 20, 25), objects.EMPTY, None),
        ((2, 2, 12, 12), objects.TWO_CLASSES, [2, 2, 10, 10]),
    ],
)
def test_only_the_image_with_the_defect_is_named(monkeypatch, box, defect, kept_box):
    monkeypatch.setattr("coatformer.data.cache._MIN_FILE_AGE_NS", 0)
    for index in range(5):
        write_voc("d", index, CLEAN)
    write_voc("d", "wrong", [*CLEAN, ("dog", box)])
    for _ in ("uncached", "cached"):
        data = api.check("d")
        assert not data.problems and data.suspected_errors == {defect: [data.root / "wrong.png"]}
        assert f"Check the labels of wrong.png: {defect}." in data.notes
        (sample,) = [sample for sample in data.train + data.val if sample.path.stem == "wrong"]
        assert [item["bbox"] for item in sample.objects[2:]] == ([kept_box] if kept_box else [])
