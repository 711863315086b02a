"""What a small mark that a model never saw costs it: python benchmarks/marked_images.py MODEL DATA

DATA is a folder with a validation split. A copy of it gets a mark on each validation image, and is scored.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from coatformer import api
from coatformer.data.images import read_image


def draw_scale_bar(image: Image.Image) -> None:
    ImageDraw.Draw(image).rectangle(
        (image.width - 120, image.height - 28, image.width - 21, image.height - 21), "black"
    )


def draw_timestamp(image: Image.Image) -> None:
    ImageDraw.Draw(image).text((8, 8), "2024-05-17 14:32", "yellow", font_size=14, stroke_width=1, stroke_fill="black")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    data = api.check(arguments.data)
    for mark in (None, draw_scale_bar, draw_timestamp):
        with tempfile.TemporaryDirectory() as temporary_directory:
            copy = shutil.copytree(data.root, Path(temporary_directory, "data"))
            for sample in data.val if mark else ():
                mark(image := read_image(sample.path))
                image.save(copy / data.get_relative_name(sample.path), quality=95)
            scores = api.evaluate(arguments.model, data=copy).metrics
        print(mark.__name__ if mark else "clean", {name: round(score, 1) for name, score in scores.items()})


if __name__ == "__main__":
    main()
