"""Choosing between downscaling and tiling for a dataset's images."""

import math
import statistics
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from ...data.description import DataSet, Sample
from ...openmmlab.configs import find_by_type
from ...weights.tiling import Tiling, scale_size
from ..base.data import DataAdapter, DatasetAnalysis
from ..crops import Crop, create_crop
from ..sizes import RESIZE_TYPES, get_input_size

_MIN_TILING_GAIN = 2  # the ratio of scales above which tiles are worth their time
_HEAVY_DOWNSCALE = 1 / 3  # images with a smaller scale are downscaled once, before training


class OpenMMLabData(DataAdapter):
    min_object_size: ClassVar[int]
    """The size in input pixels that the smallest objects need in order to be learned."""

    @abstractmethod
    def measure_smallest_objects(self, dataset: DataSet) -> float:
        """Return the typical size in pixels of the objects of the smallest class."""

    @abstractmethod
    def choose_tiling(self, dataset: DataSet, size: int, factor: float) -> Tiling: ...

    @abstractmethod
    def annotate_crops(self, crops: list[Crop], dataset: DataSet) -> list[Crop]:
        """Add the labels to one image's crops, and return those to train on."""

    def analyze_dataset(self, dataset: DataSet, size: int | Tiling | None, crop_directory: Path) -> DatasetAnalysis:
        """Downscale the images, unless their smallest objects need at least twice that scale."""
        if not (config_size := get_input_size(self.cfg)):
            return super().analyze_dataset(dataset, size, crop_directory)
        resize = find_by_type(self.config.evaluation_loaders, *RESIZE_TYPES)[0]
        long_side, short_side = sorted(resize["scale"], reverse=True)
        tiling = size if isinstance(size, Tiling) else None if size else self.config.tiling
        ratio = (size.size if isinstance(size, Tiling) else size or config_size) / config_size
        scales = [ratio * min(long_side / max(sample.size), short_side / min(sample.size)) for sample in dataset.train]
        median_scale, notes = statistics.median(scales), []

        may_tile = not (size or self.cfg.get("resolved")) and median_scale <= 1 / _MIN_TILING_GAIN
        if may_tile and (object_size := self.measure_smallest_objects(dataset)) < math.inf:
            if (factor := round(min(1, self.min_object_size / object_size), 3)) >= _MIN_TILING_GAIN * median_scale:
                tiling = self.choose_tiling(dataset, config_size, factor)
            notes.append(
                f"The smallest objects are about {object_size:.0f} px across, "
                f"or {object_size * median_scale:.1f} when shrunk."
            )
        if tiling:
            notes.append(
                f"The images are seen at {tiling.factor:.0%} of their size, in tiles of {tiling.size} px that "
                f"overlap by {tiling.overlap}. --size shrinks them instead."
            )
        elif median_scale <= 1 / _MIN_TILING_GAIN:
            notes.append(f"The images are shrunk to about {median_scale:.0%} of their size.")

        dataset.train = self._crop_samples(dataset, scales, tiling, crop_directory)
        max_objects = max(len(sample.objects) for sample in dataset.train + ([] if tiling else dataset.val))
        notes += super().analyze_dataset(dataset, size, crop_directory).notes
        return DatasetAnalysis(tiling, median_scale < _HEAVY_DOWNSCALE, max_objects, notes)

    def _crop_samples(
        self, dataset: DataSet, scales: list[float], tiling: Tiling | None, crop_directory: Path
    ) -> list[Sample]:
        samples: list[Sample] = []
        for index, (sample, scale) in enumerate(zip(dataset.train, scales, strict=True)):
            if not tiling and scale >= _HEAVY_DOWNSCALE:
                samples.append(sample)
                continue
            factor = tiling.factor if tiling else 2 * scale  # twice the scale leaves a margin for augmentation
            scaled_size = scale_size(sample.size, factor)
            boxes = [(0, 0, *scaled_size)]
            if tiling:  # full squares even of a narrow image, because the pipeline would upscale smaller crops
                corners = [tile.box[:2] for tile in tiling.compute_tiles(*scaled_size)]
                boxes = [(x, y, x + tiling.size, y + tiling.size) for x, y in corners]
            crops = [create_crop(sample, factor, box, crop_directory / f"{index}_{i}") for i, box in enumerate(boxes)]
            samples += self.annotate_crops(crops, dataset)
        return samples

    def apply_analysis(self, analysis: DatasetAnalysis) -> None:
        if analysis.is_heavily_downscaled:
            for step in find_by_type(self.config.evaluation_loaders, "Resize"):
                step["interpolation"] = "area"  # as for the training crops. Bilinear would skip most pixels.
