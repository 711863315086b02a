"""Ultralytics' layout: a text file per image, with boxes or polygons, and data.yaml."""

import numpy as np
import yaml

from ...runtime.atomic import write_text
from ..description import Sample
from ..objects import Annotation
from .base import DataSetWriter
from .polygons import join_rings, trace_polygons


class YoloWriter(DataSetWriter):
    def write_labels(self, sample: Sample, class_map: np.ndarray | None) -> None:
        rows = (
            f"{self.labels.names.index(name)} {_format_coordinates(item, sample.size)}"
            for name, item in zip(sample.classes, sample.objects, strict=True)
        )
        self.write_lines(f"labels/{sample.path.stem}.txt", rows)

    def finish(self) -> None:
        splits = dict.fromkeys(["train", "val"], self.image_directory)  # Ultralytics requires both keys
        config = splits | {"names": dict(enumerate(self.class_names.values()))}
        write_text(self.root / "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False))


def _format_coordinates(item: Annotation, size: tuple[int, int]) -> str:
    if "segmentation" in item:
        points = join_rings(trace_polygons(item))
    else:
        x, y, width, height = item["bbox"]
        points = np.array([[x + width / 2, y + height / 2], [width, height]])
    return " ".join(f"{value:.7f}" for value in (points / size).clip(0, 1).flat)
