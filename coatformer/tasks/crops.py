"""Crops of large training images, resized and written once, so that no step has to decode a whole image."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..data.description import DataSet, Sample
from ..data.images import read_image
from ..data.masks import IGNORE_INDEX, read_mask
from ..weights.tiling import Box, scale_size

_PADDING_COLOR = (124, 116, 104)  # ImageNet's mean, which normalizes to 0


@dataclass(slots=True, kw_only=True)
class Crop(Sample):
    """`box` of the image `source`, after that is resized by `factor`. Its mask holds class indices."""

    source: Sample
    factor: float
    box: Box


def create_crop(source: Sample, factor: float, box: Box, stem: Path) -> Crop:
    size = box[2] - box[0], box[3] - box[1]
    return Crop(stem.with_suffix(".jpg"), size=size, source=source, factor=factor, box=box)


def subsample_empty_crops(crops: list[Crop], is_empty: list[bool]) -> list[Crop]:
    """Keep at most as many empty crops as non-empty ones. In an aerial image nearly all may be empty."""
    empty_indices = [i for i, flag in enumerate(is_empty) if flag]
    dropped_indices = set(
        random.Random(0).sample(empty_indices, max(0, len(empty_indices) - max(2, len(crops) - len(empty_indices))))
    )
    return [crop for i, crop in enumerate(crops) if i not in dropped_indices]


def read_resized_mask(sample: Sample, dataset: DataSet, factor: float) -> Image.Image:
    assert sample.mask
    mask = Image.fromarray(read_mask(sample.mask, dataset.labels, sample.mask_values))
    return mask.resize(scale_size(sample.size, factor), Image.Resampling.NEAREST)


def crop_with_padding(image: Image.Image, box: Box, fill: int | tuple[int, ...]) -> Image.Image:
    """`box` may extend beyond the image."""
    crop = Image.new(image.mode, (box[2] - box[0], box[3] - box[1]), fill)
    crop.paste(image, (-box[0], -box[1]))
    return crop


def write_crops(dataset: DataSet) -> None:
    unique_crops = {sample.path: sample for sample in dataset.train if isinstance(sample, Crop)}
    for _, group in itertools.groupby(unique_crops.values(), lambda crop: crop.source.path):
        crops = list(group)
        source, factor = crops[0].source, crops[0].factor
        image = read_image(source.path, dataset.pixels).resize(scale_size(source.size, factor), Image.Resampling.BOX)
        mask = read_resized_mask(source, dataset, factor) if source.mask else None
        for crop in crops:
            crop.path.parent.mkdir(parents=True, exist_ok=True)
            crop_with_padding(image, crop.box, _PADDING_COLOR).save(crop.path, quality=95, subsampling=0)
            if mask and crop.mask:
                crop_with_padding(mask, crop.box, IGNORE_INDEX).save(crop.mask)


def oversample_rare_classes(samples: list[Sample], power: float, max_repeats: int = 10) -> list[Sample]:
    """Repeat each image (the most frequent class's image count ÷ its rarest class's) ** `power` times, rounded down."""
    counts = Counter(name for sample in samples for name in set(sample.classes))
    max_count = max(counts.values(), default=0)
    repeats = {name: min(max_repeats, int((max_count / count) ** power)) for name, count in counts.items()}
    return [sample for sample in samples for _ in range(max(map(repeats.__getitem__, sample.classes), default=1))]
