"""A small data set of drawn shapes in COCO's layout, for the demo."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..runtime.atomic import write_json

# The distance of each vertex from the shape's center. The vertices are at equal angles.
_VERTEX_RADII = {"disc": [1.0] * 24, "triangle": [1.15] * 3, "star": [1.15, 0.55] * 5}


def draw_shapes(root: Path, train: int, val: int, size: int = 128, seed: int = 0) -> None:
    """Write `train2017/`, `val2017/` and `annotations/` under `root`. Color is independent of the class."""
    generator = np.random.default_rng(seed)
    categories = [{"id": i, "name": name} for i, name in enumerate(_VERTEX_RADII, 1)]
    for split, count in (("train2017", train), ("val2017", val)):
        (root / split).mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            image, objects = _draw_scene(generator, size)
            name = f"{image_id:04}.png"
            image.save(root / split / name)
            images.append({"id": image_id, "file_name": name, "width": size, "height": size})
            for annotation in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **annotation})
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_json(root / "annotations" / f"instances_{split}.json", content, indent=None)


def _draw_scene(generator: np.random.Generator, size: int) -> tuple[Image.Image, list[dict[str, Any]]]:
    """Draw one to four shapes, each in its own quadrant of a smooth random background."""
    patches = Image.fromarray(generator.integers(0, 100, (4, 4, 3), dtype=np.uint8))
    image = patches.resize((size, size), Image.Resampling.BICUBIC)
    objects = []
    for quadrant in generator.permutation(4)[: generator.integers(1, 5)]:
        category = int(generator.integers(len(_VERTEX_RADII)))
        radii = np.array(list(_VERTEX_RADII.values())[category]) * generator.uniform(0.12, 0.21) * size
        angles = generator.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
        center = np.array(divmod(quadrant, 2)) * size / 2 + generator.uniform(radii[0], size / 2 - radii[0], 2)
        points = (center + np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]).round(1)
        # COCO measures from a pixel's corner, Pillow from its center.
        ImageDraw.Draw(image).polygon((points - 0.5).ravel().tolist(), tuple(generator.integers(110, 256, 3).tolist()))
        x, y = points.T
        objects.append(
            {
                "category_id": category + 1,
                "segmentation": [points.ravel().tolist()],
                "bbox": [x.min(), y.min(), np.ptp(x), np.ptp(y)],
                "area": abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2,
                "iscrowd": 0,
            }
        )
    return image, objects
