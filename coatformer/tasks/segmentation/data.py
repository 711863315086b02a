"""A segmenter's datasets."""

import math
from typing import Any

import numpy as np
from PIL import Image

from ...data.description import DataSet, Labels, Sample
from ...data.listing import group_by_key
from ...data.masks import IGNORE_INDEX, read_mask
from ...openmmlab.configs import iter_dicts
from ...openmmlab.datasets import ANNOTATION_LOADERS
from ...visualization import drawing
from ...weights.tiling import Tiling
from ..base.data import DatasetAnalysis
from ..crops import Crop, crop_with_padding, read_resized_mask, subsample_empty_crops
from ..openmmlab_base.data import OpenMMLabData

_MEASURED_MASK_COUNT = 12


class SegmentationData(OpenMMLabData):
    label_type = "segmentation"
    min_object_size = 4

    def measure_smallest_objects(self, dataset: DataSet) -> float:
        """A class's thickness is twice its area divided by the length of its border."""
        areas, borders = np.zeros((2, 256))
        groups = group_by_key((name, sample) for sample in dataset.train for name in sample.classes).values()
        count_per_class = max(1, _MEASURED_MASK_COUNT // len(groups or [0]))
        samples = [sample for group in groups for sample in group[:: math.ceil(len(group) / count_per_class)]]
        for sample in {sample.path: sample for sample in samples}.values():
            assert sample.mask
            mask = read_mask(sample.mask, dataset.labels, sample.mask_values)
            areas += Image.fromarray(mask).histogram()
            for a, b in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
                borders += np.bincount(np.append(a[a != b], b[a != b]), minlength=256)
        is_present = (borders > 0) & (np.arange(256) != IGNORE_INDEX)
        return float((2 * areas[is_present] / borders[is_present]).min(initial=math.inf))

    def choose_tiling(self, dataset: DataSet, size: int, factor: float) -> Tiling:
        return Tiling(size, factor, size // 8)

    def annotate_crops(self, crops: list[Crop], dataset: DataSet) -> list[Crop]:
        """A crop is empty if it contains only the image's largest class."""
        mask, names = read_resized_mask(crops[0].source, dataset, crops[0].factor), dataset.labels.names
        largest_class = names[int(np.argmax(mask.histogram()[: len(names)]))]
        for crop in crops:
            crop.mask, crop.mask_values = crop.path.with_suffix(".png"), list(range(len(names)))
            pixel_counts = crop_with_padding(mask, crop.box, IGNORE_INDEX).histogram()
            crop.classes = [name for name, count in zip(names, pixel_counts, strict=False) if count]
        return subsample_empty_crops(crops, [set(crop.classes) <= {largest_class} for crop in crops])

    def apply_analysis(self, analysis: DatasetAnalysis) -> None:
        super().apply_analysis(analysis)
        if self.cfg.get("val_evaluator"):
            self.cfg.val_evaluator.choose_threshold = True

    def create_dataset_kwargs(self, dataset: DataSet, pipeline: list[Any]) -> dict[str, Any]:
        mask_loader = {"type": "LoadMask", "values": dataset.labels.values, "colour": dataset.labels.colour_masks}
        return {
            "data_prefix": dict.fromkeys(["img_path", "seg_map_path"], str(dataset.root)),
            "pipeline": [mask_loader if step["type"] in ANNOTATION_LOADERS else step for step in pipeline],
        }

    def create_metainfo(self, dataset: DataSet) -> dict[str, Any]:
        """mmseg's inferencer requires a palette."""
        palette = list(map(drawing.get_class_color, range(len(dataset.labels.names))))
        return super().create_metainfo(dataset) | {"palette": palette}

    def create_annotation(self, sample: Sample, dataset: DataSet, class_indices: dict[str, int]) -> dict[str, Any]:
        annotation: dict[str, Any] = {"seg_map_path": sample.mask and dataset.get_relative_name(sample.mask)}
        if sample.mask_values:
            annotation["mask_values"] = sample.mask_values
        if isinstance(sample, Crop):
            annotation["colour"] = False
        return annotation

    def get_labels(self, built_dataset: Any) -> Labels:
        names = super().get_labels(built_dataset).names
        configs = iter_dicts([self.cfg.get("train_dataloader") or self.cfg.test_dataloader, built_dataset.metainfo])
        first_value = int(any(config.get("reduce_zero_label") for config in configs))
        return Labels(names, list(range(first_value, first_value + len(names))), 0 if first_value else 255)


ADAPTER = SegmentationData
