"""A detector's datasets."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from ...data.description import DataSet, Labels, Sample
from ...data.listing import group_by_key
from ...data.objects import to_coco
from ...openmmlab.configs import find_by_type
from ...runtime.atomic import write_json
from ...weights.tiling import Tiling
from ..base.data import DatasetAnalysis
from ..crops import Crop, subsample_empty_crops
from ..openmmlab_base.data import OpenMMLabData
from .crops import add_objects

GROUND_TRUTH_FILE = "val_coco.json"

# Each limit in `model`, and the multiple of the most crowded image's object count that it must reach.
_DETECTION_LIMITS = {
    "train_cfg.rpn_proposal.nms_pre": 4,
    "train_cfg.rpn_proposal.max_per_img": 4,
    "test_cfg.rpn.nms_pre": 4,
    "test_cfg.rpn.max_per_img": 4,
    "test_cfg.nms_pre": 4,
    "test_cfg.rcnn.max_per_img": 2,
    "test_cfg.max_per_img": 2,
}


class DetectionData(OpenMMLabData):
    label_type = "detection"
    min_object_size = 24

    def measure_smallest_objects(self, dataset: DataSet) -> float:
        class_sizes = _group_box_sizes(dataset)
        return min((float(np.median(np.sqrt(sizes.prod(1)))) for sizes in class_sizes), default=math.inf)

    def choose_tiling(self, dataset: DataSet, size: int, factor: float) -> Tiling:
        """The overlap is large enough to contain most objects."""
        overlap = factor * max(float(np.percentile(sizes.max(1), 80)) for sizes in _group_box_sizes(dataset))
        side = 32 * round(np.clip(3 * overlap, 1.2 * size, 1.6 * size) / 32)
        return Tiling(side, factor, round(np.clip(overlap, side / 8, side / 2.5)))

    def annotate_crops(self, crops: list[Crop], dataset: DataSet) -> list[Crop]:
        add_objects(crops)
        return subsample_empty_crops(crops, [not crop.objects for crop in crops])

    def apply_analysis(self, analysis: DatasetAnalysis) -> None:
        super().apply_analysis(analysis)
        model = self.cfg.model
        for config_key, multiple in _DETECTION_LIMITS.items():
            *parent_keys, key = config_key.split(".")
            parent = functools.reduce(lambda config, name: config.get(name) or {}, parent_keys, model)
            if parent.get(key, 0) > 0 and f"model.{config_key}" not in self.config.overrides:
                parent[key] = max(parent[key], multiple * analysis.max_objects)
        if "num_queries" in model and "max_per_img" in model.test_cfg:  # DETR selects from queries × classes
            model.test_cfg.max_per_img = min(model.test_cfg.max_per_img, model.num_queries)

    def set_datasets(self, dataset: DataSet, annotation_directory: Path) -> None:
        super().set_datasets(dataset, annotation_directory)
        for step in find_by_type([self.cfg.get("train_dataloader"), self.cfg.get("custom_hooks")], "LoadAnnotations"):
            step["with_mask"] = dataset.has_outlines and self.config.has_masks
        for step in find_by_type(self.config.evaluation_loaders, "LoadAnnotations"):
            step["with_mask"] = False  # the metric reads them from the file, and needs none at the image's size

    def write_annotations(self, dataset: DataSet, annotation_directory: Path) -> None:
        super().write_annotations(dataset, annotation_directory)
        ground_truth = to_coco(dataset.val, dataset.labels, dataset.root)
        write_json(annotation_directory / GROUND_TRUTH_FILE, ground_truth, indent=None)

    def create_annotation(self, sample: Sample, dataset: DataSet, class_indices: dict[str, int]) -> dict[str, Any]:
        instances = []
        for class_name, annotation in zip(sample.classes, sample.objects, strict=True):
            x, y, width, height = annotation["bbox"]
            if min(width, height) >= 1:  # as in mmdet's `CocoDataset`
                instances.append(
                    {
                        "bbox": [x, y, x + width, y + height],
                        "bbox_label": class_indices[class_name],
                        "ignore_flag": annotation.get("iscrowd", 0),
                        "mask": annotation.get("segmentation"),
                    }
                )
        return {"width": sample.size[0], "height": sample.size[1], "instances": instances}

    def get_labels(self, built_dataset: Any) -> Labels:
        if not hasattr(built_dataset, "cat_ids"):
            names = super().get_labels(built_dataset).names
            return Labels(names, list(range(len(names))))
        # mmdet orders the classes as the annotation file does, whatever their order in the config.
        categories = built_dataset.COCOAPI(built_dataset.ann_file).loadCats(built_dataset.cat_ids)
        return Labels([category["name"] for category in categories], list(built_dataset.cat_ids))


def _group_box_sizes(dataset: DataSet) -> list[np.ndarray]:
    """Return the (width, height) of each box, for each class that has at least a few objects."""
    pairs = (pair for sample in dataset.train for pair in zip(sample.classes, sample.objects, strict=True))
    groups = group_by_key((class_name, annotation["bbox"][2:]) for class_name, annotation in pairs).values()
    min_count = min(5, max(map(len, groups), default=0))
    return [np.array(sizes, float) for sizes in groups if len(sizes) >= min_count]


ADAPTER = DetectionData
