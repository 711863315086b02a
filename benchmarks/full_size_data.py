"""Start-up time and memory on generated data: python benchmarks/full_size_data.py imagenet|coco FRACTION TEMP_DIR

FRACTION is relative to the real dataset's size, such as 0.1. The images are tiny, so the first start leaves out most of
the decoding, which takes about as long per real image at any dataset size.
"""

import io
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def write_images(paths: list[Path], side: int) -> None:
    """Write one image, with different trailing bytes in each file so that none is a duplicate."""
    buffer = io.BytesIO()
    Image.new("RGB", (side, side), "gray").save(buffer, "JPEG")
    for directory in {path.parent for path in paths}:
        directory.mkdir(parents=True)
    for path in paths:
        path.write_bytes(buffer.getvalue() + os.fsencode(path))


def write_imagenet(root: Path, fraction: float) -> str:
    for split, count in (("train", 1_281_167), ("val", 50_000)):
        write_images([root / f"{split}/n{i % 1000:08}/{i}.JPEG" for i in range(round(fraction * count))], 8)
    return "classify_coatformer_n"


def write_coco(root: Path, fraction: float) -> str:
    """Polygons of 24 points, which give a file of about the real one's size."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for split, images, objects in (("train2017", 118_287, 860_001), ("val2017", 5_000, 36_781)):
        names = [f"{i:012}.jpg" for i in range(round(fraction * images))]
        write_images([root / split / name for name in names], 200)
        annotations = []
        for i, (x, y) in enumerate(rng.uniform(120, 170, (round(fraction * objects), 2)).round(2).tolist()):
            polygon = np.stack([x + 20 * np.cos(angles), y + 20 * np.sin(angles)], 1).round(2).ravel().tolist()
            geometry = {"segmentation": [polygon], "bbox": [x - 20, y - 20, 40, 40], "area": 1242.3, "iscrowd": 0}
            annotations.append({"id": i + 1, "image_id": i % len(names), "category_id": i % 80, **geometry})
        content = {
            "images": [{"id": i, "file_name": name, "width": 200, "height": 200} for i, name in enumerate(names)],
            "categories": [{"id": i, "name": f"class {i}"} for i in range(80)],
            "annotations": annotations,
        }
        (root / f"instances_{split}.json").write_text(json.dumps(content))
    return "mask_rcnn_coatformer_n"


def measure_startup(recipe: str, root: Path) -> str:
    """The CPU time and the peak memory until the first iteration has ended."""
    command = [sys.executable, "-m", "coatformer", "train", recipe, "--data", root / "data", "--work-dir", root / "run"]
    environment = os.environ | {"COATFORMER_CACHE": str(root / "cache")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stdout or () if "iteration 1/" in line)
        process.kill()
        usage = os.wait4(process.pid, 0)[2]
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.1f} GB"


if __name__ == "__main__":
    name, fraction, root = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
    root.mkdir()
    with multiprocessing.Pool(1) as pool:  # or else the command would inherit this process's peak memory
        recipe = pool.apply({"imagenet": write_imagenet, "coco": write_coco}[name], (root / "data", fraction))
    print(
        f"{name} × {fraction}: first start {measure_startup(recipe, root)}; next start {measure_startup(recipe, root)}"
    )
    shutil.rmtree(root)
