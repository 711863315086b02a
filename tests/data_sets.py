"""Small data sets for the tests."""

import hashlib
import json
from pathlib import Path

import numpy as np
from PIL import Image

from coatformer.data.shapes import draw_shapes

NAMES = ["<b>a & b</b>", "猫 [x](y)", "Ünï"]


def write_noise_image(path, size=(40, 30), mean_color=(128, 128, 128), **options):
    """An image that differs from the one at every other path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(hashlib.sha256("/".join(path.parts[-4:]).encode()).digest()))
    pixels = np.array(mean_color) + rng.integers(-40, 40, (size[1], size[0], 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, **options)
    return path


def write_class_directories(root, names=("cat", "dog"), count=5):
    for i, name in enumerate(names):
        for index in range(count):
            write_noise_image(Path(root, name, f"{index}.png"), mean_color=np.roll([200, 60, 60], i))
    return Path(root)


def save_json(path, content, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)


def save_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


def write_shapes(root, train=8, val=4):
    """Drawn shapes whose class names need escaping, and whose ids have gaps and another order in validation."""
    draw_shapes(Path(root), train, val, size=64)
    ids = (7, 0, 30)
    for split, order in (("train", 1), ("val", -1)):
        path = Path(root, "annotations", f"instances_{split}2017.json")
        content = json.loads(path.read_text())
        content["categories"] = [dict(id=i, name=name) for i, name in zip(ids, NAMES, strict=True)][::order]
        for annotation in content["annotations"]:
            annotation["category_id"] = ids[annotation["category_id"] - 1]
        save_json(path, content)
    return Path(root)


def save_mask(path, pixels, palette=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    mask = Image.fromarray(np.asarray(pixels, np.uint16 if np.max(pixels) > 255 else np.uint8))
    if palette:
        mask.putpalette(palette)
    mask.save(path)


def build_stripes(values, shift=0, size=(48, 40)):
    """A mask of vertical stripes, one for each value."""
    columns = np.array(values)[(np.arange(size[0]) + shift) % size[0] * len(values) // size[0]]
    return np.repeat(columns[None], size[1], 0)


def write_mask_directories(root, values=(0, 1, 2), count=5, images="images", masks="masks", palette=None):
    """Images whose pixel colors determine their masks."""
    for i in range(count):
        path = write_noise_image(Path(root, images, f"{i}.png"), (48, 40))
        tint = np.array([[200, 0, 0], [0, 200, 0], [0, 0, 200], [0, 0, 0]])[
            build_stripes(range(len(values)), 7 * i) % 4
        ]
        Image.fromarray((np.asarray(Image.open(path)) // 4 + tint).astype(np.uint8)).save(path)
        save_mask(Path(root, masks, f"{i}.png"), build_stripes(values, 7 * i), palette)
    return Path(root)


def write_data_set_for_recipe(kind, root):
    return (
        write_shapes if "rcnn" in kind else write_mask_directories if kind == "upernet" else write_class_directories
    )(root)


def read_all_files(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}
