"""Pascal VOC's layout, with an XML file of boxes per image."""

from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from ...runtime.atomic import write_json
from ..description import Sample
from .base import DataSetWriter


class VocWriter(DataSetWriter):
    image_directory = "JPEGImages"

    def write_labels(self, sample: Sample, class_map: np.ndarray | None) -> None:
        annotation, (width, height) = Element("annotation"), sample.size
        size = {"width": width, "height": height, "depth": 3}
        _add_elements(annotation, {"folder": self.image_directory, "filename": sample.path.name, "size": size})
        for name, item in zip(sample.classes, sample.objects, strict=True):
            x, y, w, h = item["bbox"]
            box = {"xmin": x, "ymin": y, "xmax": round(x + w, 2), "ymax": round(y + h, 2)}
            fields = {"name": self.class_names[name], "truncated": 0, "difficult": 0, "bndbox": box}
            _add_elements(annotation, {"object": fields})
        ElementTree.indent(annotation)
        self.write_lines(f"Annotations/{sample.path.stem}.xml", [ElementTree.tostring(annotation, "unicode")])

    def finish(self) -> None:
        stems = sorted(path.stem for path in (self.root / self.image_directory).iterdir())
        self.write_lines("ImageSets/Main/train.txt", stems)
        self.write_lines("classes.txt", self.class_names.values())
        # For CVAT, whose labelmap.txt cannot store a name that has a colon.
        write_json(self.root / "dataset_meta.json", {"labels": list(self.class_names.values())})


def _add_elements(parent: Element, fields: Mapping[str, object]) -> None:
    for tag, value in fields.items():
        child = SubElement(parent, tag)
        if isinstance(value, dict):
            _add_elements(child, value)
        else:
            child.text = str(value)
