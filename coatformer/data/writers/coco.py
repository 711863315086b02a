"""One COCO file in CVAT's layout, with exact masks as RLE."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools import mask as rle

from ...runtime.atomic import write_json
from ..description import Labels, Sample
from ..objects import Annotation, to_coco
from .base import DataSetWriter

_MIN_BOX_IOU = 0.5  # with the bounds of the mask. `check` reports a file in which many boxes have less.


class CocoWriter(DataSetWriter):
    def __init__(self, root: Path, labels: Labels) -> None:
        super().__init__(root, labels)
        self._samples: list[Sample] = []

    def convert_class_names(self) -> dict[str, str]:
        return {name: name for name in self.labels.names}

    def write_labels(self, sample: Sample, class_map: np.ndarray | None) -> None:
        self._samples.append(replace(sample, objects=list(map(_create_annotation, sample.objects))))

    def finish(self) -> None:
        category_ids = self.labels.values or []
        offset = max(0, 1 - min(category_ids))  # Datumaro imports the objects of category 0 without a label
        labels = replace(self.labels, values=[category_id + offset for category_id in category_ids])
        content = to_coco(self._samples, labels, self.root / self.image_directory)
        write_json(self.root / "annotations" / "instances_default.json", content | {"licenses": []}, indent=None)


def _create_annotation(item: Annotation) -> Annotation:
    box, mask = item["bbox"], item.get("segmentation")
    area = int(rle.area(mask)) if mask else 0
    if area and rle.iou([box], [bounds := rle.toBbox(mask).tolist()], [0])[0, 0] < _MIN_BOX_IOU:
        box = bounds
    return {
        "bbox": box,
        "area": area or box[2] * box[3],
        "segmentation": mask if area else [],
        "iscrowd": 0,
        "score": item["score"],
    }
