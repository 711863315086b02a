"""Link the training images of the shipped weights into OUT/imagenet and OUT/coco, without any image that is scored.

python benchmarks/pretraining_images.py OUT --imagenet DIRECTORY ... --coco DIRECTORY --scored DIRECTORY ...

An image is left out if it has the file name of an earlier or a scored image, if it is named as an ImageNet validation
image, or if its thumbnail correlates with that of a scored image.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

MAX_CORRELATION = 0.93  # set low: it also removes some images that are no copies
COCO_IMAGE_COUNT = 32_000
CHUNK_SIZE = 500


def list_images(directories: list[Path]) -> list[Path]:
    paths = (path for directory in directories for path in sorted(directory.rglob("*")))
    return [path for path in paths if path.suffix.lower() in (".jpg", ".jpeg")]


def compute_thumbnails(path: Path) -> np.ndarray:
    """Gray 16×16 thumbnails of the whole image and of two central squares, with mean 0 and norm 1: (3, 256)."""
    image = Image.open(path)
    image.draft("L", (28, 28))
    gray, (width, height) = image.convert("L"), image.size
    sides = (min(image.size), 0.875 * min(image.size))  # the usual center crops
    squares = [((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2) for side in sides]
    pixels = np.float32([gray.resize((16, 16), Image.BILINEAR, box) for box in (None, *squares)]).reshape(3, -1)
    pixels -= pixels.mean(1, keepdims=True)
    return pixels / (np.linalg.norm(pixels, axis=1, keepdims=True) + 1e-6)


def link_unscored_images(paths: list[Path], scored_thumbnails: np.ndarray, output_directory: Path) -> None:
    output_directory.mkdir(parents=True)
    for start in range(0, len(paths), CHUNK_SIZE):
        chunk = paths[start : start + CHUNK_SIZE]
        thumbnails = np.stack([compute_thumbnails(path)[0] for path in chunk])  # the training images are square
        for path, correlation in zip(chunk, (thumbnails @ scored_thumbnails.T).max(1), strict=True):
            if correlation <= MAX_CORRELATION:
                (output_directory / path.name).symlink_to(path.resolve())
    print(f"{output_directory}: {len(list(output_directory.iterdir()))} of {len(paths)} images", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for name in ("--imagenet", "--coco", "--scored"):
        parser.add_argument(name, type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    scored = list_images(arguments.scored)
    scored_names = {path.stem for path in scored}
    scored_thumbnails = np.concatenate([compute_thumbnails(path) for path in scored])
    for source, max_count in (("imagenet", None), ("coco", COCO_IMAGE_COUNT)):
        by_name = {path.stem: path for path in reversed(list_images(getattr(arguments, source)))}
        names = sorted(name for name in by_name.keys() - scored_names if not name.startswith("ILSVRC2012_val"))
        link_unscored_images([by_name[name] for name in names[:max_count]], scored_thumbnails, arguments.out / source)


if __name__ == "__main__":
    main()
