"""labelme's JSON file beside each image."""

from typing import Any

import numpy as np

from ...runtime.atomic import write_json
from ..description import Sample
from .base import DataSetWriter
from .polygons import trace_polygons

_FORMAT_VERSION = "5.0.1"


class LabelmeWriter(DataSetWriter):
    image_directory = ""

    def write_labels(self, sample: Sample, class_map: np.ndarray | None) -> None:
        shapes: list[dict[str, Any]] = []
        for object_id, (name, item) in enumerate(zip(sample.classes, sample.objects, strict=True), 1):
            if "segmentation" in item:
                shape_type, parts = "polygon", [polygon.tolist() for polygon in trace_polygons(item)]
            else:
                x, y, width, height = item["bbox"]
                shape_type, parts = "rectangle", [[[x, y], [round(x + width, 2), round(y + height, 2)]]]
            group_id = object_id if len(parts) > 1 else None
            fields = {"label": self.class_names[name], "group_id": group_id, "shape_type": shape_type}
            shapes += [fields | {"points": points, "flags": {}} for points in parts]
        content: dict[str, Any] = {
            "version": _FORMAT_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": sample.path.name,
            "imageData": None,
            "imageWidth": sample.size[0],
            "imageHeight": sample.size[1],
        }
        write_json(sample.path.with_suffix(".json"), content, indent=None)

    def finish(self) -> None:
        self.write_lines("labels.txt", self.class_names.values())
