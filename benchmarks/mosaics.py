"""Join a data set's images into mosaics, to compare a run in tiles with one on the images one by one.

python benchmarks/mosaics.py DATA OUT WIDTH HEIGHT

Each image of DATA is used once. The last mosaic of a split is padded with the first images again.
"""

import argparse
import itertools
import math
from pathlib import Path

from PIL import Image

from coatformer import api
from coatformer.data.description import Sample
from coatformer.data.objects import to_coco
from coatformer.runtime.atomic import write_json


def write_mosaic(tiles: list[tuple[Sample, tuple[int, int]]], path: Path, size: tuple[int, int]) -> Sample:
    image, mask, mosaic = Image.new("RGB", size), Image.new("L", size), Sample(path, size=size)
    for sample, (x, y) in tiles:
        image.paste(Image.open(sample.path), (x, y))
        if sample.mask:
            mask.paste(Image.open(sample.mask), (x, y))
        for name, annotation in zip(sample.classes, sample.objects, strict=False):
            left, top, width, height = annotation["bbox"]
            mosaic.classes.append(name)
            mosaic.objects.append(annotation | {"bbox": [left + x, top + y, width, height]})
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=95)
    if tiles[0][0].mask:
        path.parent.with_name("masks").mkdir(exist_ok=True)
        mask.save(path.parent.with_name("masks") / f"{path.stem}.png")
    return mosaic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, argument_type in (("data", Path), ("out", Path), ("width", int), ("height", int)):
        parser.add_argument(name, type=argument_type)
    arguments = parser.parse_args()
    data, size = api.check(arguments.data), (arguments.width, arguments.height)
    offsets = list(itertools.product(*map(range, (0, 0), size, data.train[0].size)))
    for split, samples in (("train", data.train), ("val", data.val)):
        directory, source = arguments.out / split / "images", itertools.cycle(samples)
        mosaics = [
            write_mosaic([(next(source), offset) for offset in offsets], directory / f"{i}.jpg", size)
            for i in range(math.ceil(len(samples) / len(offsets)))
        ]
        if data.task == "detection":
            write_json(directory / "annotations.json", to_coco(mosaics, data.labels, directory))


if __name__ == "__main__":
    main()
