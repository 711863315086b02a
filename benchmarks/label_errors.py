"""How many corrupted images of BCCD `coatformer test --out` ranks in its top 10%.

In each split, 5% of the images get one error each. A random object is removed, given another class, or shifted by
30 to 60% of its size. Each image is predicted once, and ranked for each seed by the function that `test` calls.

    python benchmarks/label_errors.py BCCD bccd_corrupted            # writes the copy of seed 0, to train on
    python benchmarks/label_errors.py BCCD copy --model RUN --split test --seeds 200 250
"""

import argparse
import math
import random
import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from coatformer import api
from coatformer.data.loading import read_evaluation_set
from coatformer.tasks.detection.label_errors import find_label_errors
from coatformer.tasks.detection.operating_point import ImageObjects

KINDS = ("missing", "wrong class", "misplaced")
CLASSES = ("Platelets", "RBC", "WBC")
CORRUPTED_FRACTION, TOP_FRACTION = 0.05, 0.1


def corrupt_object(root: ElementTree.Element, kind: str, rng: random.Random) -> str:
    """Corrupt one random object of a VOC annotation, and return its original class."""
    target = rng.choice(root.findall("object"))
    class_name = target.findtext("name")
    if kind == "missing":
        root.remove(target)
    elif kind == "wrong class":
        target.find("name").text = rng.choice([name for name in CLASSES if name != class_name])
    else:
        angle, distance = rng.uniform(0, 2 * math.pi), rng.uniform(0.3, 0.6)
        for axis, side, direction in (("x", "width", math.cos(angle)), ("y", "height", math.sin(angle))):
            ends = [target.find(f"bndbox/{axis}{end}") for end in ("min", "max")]
            low, high = (int(end.text) for end in ends)
            shift = round(distance * direction * (high - low))
            if low + shift < 1 or high + shift > int(root.findtext(f"size/{side}")):
                shift = -shift  # the box stays inside the image
            for end in ends:
                end.text = str(int(end.text) + shift)
    return class_name


def write_corrupted_copy(source: Path, destination: Path, seed: int) -> dict[str, tuple[str, str]]:
    """Return the kind of error and the object's class for each corrupted image, by its stem."""
    shutil.rmtree(destination / "Annotations", ignore_errors=True)
    shutil.copytree(source / "Annotations", destination / "Annotations", copy_function=shutil.copyfile)
    for name in ("JPEGImages", "ImageSets"):
        if not (destination / name).exists():
            shutil.copytree(source / name, destination / name)
    rng, errors = random.Random(seed), {}
    for split in ("train", "val", "test"):
        stems = (source / f"ImageSets/Main/{split}.txt").read_text().split()
        for stem in rng.sample(stems, round(CORRUPTED_FRACTION * len(stems))):
            path, kind = destination / f"Annotations/{stem}.xml", rng.choice(KINDS)
            tree = ElementTree.parse(path)
            errors[stem] = kind, corrupt_object(tree.getroot(), kind, rng)
            tree.write(path)
    return errors


def rank_images(predictor: api.Predictor, root: Path, split: str, detections: dict[Path, list]) -> list[str]:
    """Return the images' stems, the most suspect first. `detections` caches the predictions."""
    labels, images = predictor.spec.labels, []
    for sample in read_evaluation_set(root, "detection", labels, None, split_name=split).val:
        if sample.path not in detections:
            records = predictor(sample.path).records
            detections[sample.path] = [record | {"label": labels.names.index(record["label"])} for record in records]
        pairs = zip(sample.objects, sample.classes, strict=True)
        objects = [item | {"label": labels.names.index(name)} for item, name in pairs]
        images.append(ImageObjects(sample.path.stem, detections[sample.path], objects))
    object_counts = np.bincount([item["label"] for image in images for item in image.objects])
    scores = np.array([error.score for error in find_label_errors(images, object_counts)])
    return [images[i].path for i in np.argsort(-scores, kind="stable")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("copy", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 1), metavar=("START", "STOP"))
    arguments = parser.parse_args()
    predictor = arguments.model and api.Predictor(arguments.model, threshold=0)
    detections, hits, totals = {}, Counter(), Counter()
    for seed in range(*arguments.seeds):
        errors = write_corrupted_copy(arguments.source, arguments.copy, seed)
        ranking = rank_images(predictor, arguments.copy, arguments.split, detections) if predictor else []
        for index, stem in enumerate(ranking):
            if stem in errors:
                groups = ["all", errors[stem][0], " ".join(errors[stem])]
                totals.update(groups)
                hits.update(groups if index < round(TOP_FRACTION * len(ranking)) else [])
    for group, total in sorted(totals.items()):
        print(f"{group}: {hits[group]} of {total} ({hits[group] / total:.0%})")


if __name__ == "__main__":
    main()
