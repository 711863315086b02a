"""Validation and completion of objects as COCO annotations, whichever format they were read from."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from .description import Labels, Sample

Annotation = dict[str, Any]

# The reasons for which something is left out.
DEGENERATE_POLYGON = "polygons with under three points or no area"
NO_AREA = "objects with no area inside their image"
DUPLICATE = "duplicates of an object"
# Probable labeling errors, whose files are named.
EMPTY, INVERTED = "boxes under a pixel wide or high", "inverted boxes, whose corners are now swapped"
FAR_OUTSIDE, TWO_CLASSES = "boxes that are over a quarter outside their image", "one box under two classes"
SUSPECTED_ERRORS = (EMPTY, INVERTED, FAR_OUTSIDE, TWO_CLASSES)
# Evidence that the boxes follow another convention.
MASK_MISMATCH, OUT_OF_BOUNDS, LIKE_FRACTIONS = "mask mismatch", "out of bounds", "like fractions"
LIKE_CORNERS, AREA_OF_CORNERS = "like corners", "area of corners"

_DUPLICATE_BOX_IOU, _DUPLICATE_OBJECT_IOU = 0.9, 0.98
_MAX_DUPLICATE_SHIFT = 1 / _DUPLICATE_BOX_IOU - 1  # of an edge, as a fraction of the box's side
_FIELDS = ("bbox", "area", "iscrowd", "segmentation")


def apply_corrections(raw: Annotation, corrections: Annotation) -> Annotation:
    """Return `bbox`, `area`, `iscrowd` and, if there is one, `segmentation`."""
    return {key: value for key in _FIELDS if (value := corrections.get(key, raw.get(key))) is not None}


def compute_corrections(raw: Annotation, size: tuple[int, int], counts: Counter[str]) -> Annotation | None:
    """Return the fields of `raw` that have to change, usually none; or None if the object has no area.

    Increments `counts` for each defect. Raises ValueError or TypeError for an invalid annotation.
    """
    width, height = size
    segmentation = normalize_segmentation(raw.get("segmentation"), width, height, counts)
    encoded = encode_rle(segmentation, width, height) if segmentation else None
    box = [float(value) for value in raw.get("bbox") or ()]
    if not any(box):
        box = rle.toBbox(encoded).tolist() if encoded else [0.0] * 4
    if len(box) != 4 or not all(abs(value) < 1e9 for value in box):
        raise ValueError(f"its bbox is {raw['bbox']}, not [x, y, width, height]")
    x, y, w, h = box
    if w < 0 or h < 0:  # drawn from its far corner
        x, y, w, h = min(x, x + w), min(y, y + h), abs(w), abs(h)
        counts[INVERTED] += 1
    if 0 < max(x, y, w, h) <= 1:
        counts[LIKE_FRACTIONS] += 1
    if angle := _get_rotation(raw):
        if not segmentation or segmentation == box_to_polygons([x, y, w, h]):
            rotated = _rotate_box([x, y, w, h], angle)
            segmentation, encoded = segmentation and rotated, encoded and encode_rle(rotated, width, height)
            x, y, w, h = compute_bounds(rotated)
        else:
            x, y, w, h = rle.toBbox(encoded).tolist()
    elif not segmentation:
        _count_corner_evidence([x, y, w, h], float(raw.get("area") or 0), size, counts)
    visible_area = max(0, min(x + w, width) - max(x, 0)) * max(0, min(y + h, height) - max(y, 0))
    if (is_empty := min(w, h) < 1) or visible_area < 0.75 * w * h:
        counts[EMPTY if is_empty else FAR_OUTSIDE] += 1
    if is_empty or not visible_area:
        counts[NO_AREA] += 1
        return None

    if encoded and min(w, h) >= 4 and _compute_box_iou([x, y, w, h], rle.toBbox(encoded).tolist()) < 0.5:
        counts[MASK_MISMATCH] += 1

    area = float(raw.get("area") or 0)
    if not 0 < area < math.inf:
        area = float(rle.area(encoded) if encoded else 0) or w * h
    fields = zip(_FIELDS, ([x, y, w, h], area, int(raw.get("iscrowd") or 0), segmentation or None), strict=True)
    return {key: value for key, value in fields if value != raw.get(key)}


def find_duplicates(
    objects: list[Annotation], classes: list[str], size: tuple[int, int], counts: Counter[str]
) -> set[int]:
    """Return the indices of corrected `objects` that repeat another. Of a box and a mask, the box is the duplicate.

    An object that repeats one of another class is no duplicate, and increments `counts[TWO_CLASSES]`.
    A spatial hash limits the comparisons to boxes of similar position and size, so the time is linear.
    """
    is_box = [item.get("segmentation") in (None, box_to_polygons(item["bbox"])) for item in objects]
    ranks = [("segmentation" not in item, is_box[i]) for i, item in enumerate(objects)]

    def is_duplicate(index: int, original: int) -> bool:
        iou = _compute_box_iou(objects[index]["bbox"], objects[original]["bbox"])
        if iou < _DUPLICATE_BOX_IOU or ranks[index] != ranks[original]:
            return iou >= _DUPLICATE_BOX_IOU
        if not is_box[index]:
            first, second = (encode_rle(objects[i]["segmentation"], *size) for i in (index, original))
            iou = rle.iou([first], [second], [0])[0, 0]
        return iou >= _DUPLICATE_OBJECT_IOU

    duplicates = set()
    originals: dict[tuple[object, ...], list[int]] = {}
    for index in sorted(range(len(objects)), key=ranks.__getitem__):
        x, y, w, h = objects[index]["bbox"]
        nearby = originals.keys() & product(_list_nearby_cells(x, w), _list_nearby_cells(y, h))
        repeated = {classes[other] for cell in nearby for other in originals[cell] if is_duplicate(index, other)}
        if classes[index] in repeated:
            duplicates.add(index)
            continue
        originals.setdefault((_get_cell(x, w), _get_cell(y, h)), []).append(index)
        if repeated:
            counts[TWO_CLASSES] += 1
    return duplicates


def _get_cell(start: float, length: float) -> tuple[int, int]:
    """Hash an interval to the binary exponent of its length, and its position on a grid of that scale."""
    exponent = math.frexp(length)[1]
    return exponent, int(start // 2.0 ** (exponent - 1))


def _list_nearby_cells(start: float, length: float) -> set[tuple[int, int]]:
    shift = _MAX_DUPLICATE_SHIFT * length
    return {_get_cell(start + a, length + b) for a in (-shift, shift) for b in (-shift, shift)}


def _compute_box_iou(first: list[float], second: list[float]) -> float:
    width = min(first[0] + first[2], second[0] + second[2]) - max(first[0], second[0])
    height = min(first[1] + first[3], second[1] + second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0.0
    return width * height / (first[2] * first[3] + second[2] * second[3] - width * height)


def compute_bounds(polygons: list[list[float]]) -> list[float]:
    xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return [min(xs), min(ys), round(max(xs) - min(xs), 9), round(max(ys) - min(ys), 9)]


def box_to_polygons(box: list[float]) -> list[list[float]]:
    x, y, w, h = box
    return [[x, y, x + w, y, x + w, y + h, x, y + h]]


def encode_rle(segmentation: Any, width: int, height: int) -> Any:
    """Convert polygons or RLE to compressed RLE."""
    return segmentation if isinstance(segmentation, dict) else rle.merge(rle.frPyObjects(segmentation, height, width))


def _get_rotation(raw: Annotation) -> float:
    """Return the angle in degrees by which CVAT rotates a box clockwise about its center."""
    attributes = raw.get("attributes")
    angle = float((attributes if isinstance(attributes, dict) else {}).get("rotation") or raw.get("rotation") or 0)
    if not math.isfinite(angle):
        raise ValueError(f"its rotation is {angle}")
    return angle % 360


def _rotate_box(box: list[float], degrees: float) -> list[list[float]]:
    corners = np.reshape(box_to_polygons(box), (4, 2))
    center, cos, sin = corners.mean(0), np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return [((corners - center) @ [[cos, sin], [-sin, cos]] + center).round(4).ravel().tolist()]


def _count_corner_evidence(box: list[float], area: float, size: tuple[int, int], counts: Counter[str]) -> None:
    """Without a mask to compare with, only the statistics of many boxes show that they are [x1, y1, x2, y2]."""
    (x, y, w, h), (width, height) = box, size
    if x + 0.95 * w > width + 2 or y + 0.95 * h > height + 2 or min(x + 0.05 * w, y + 0.05 * h) < -2:
        counts[OUT_OF_BOUNDS] += 1
    if x < w <= width + 1 and y < h <= height + 1:
        counts[LIKE_CORNERS] += 1
        if abs(area - (w - x) * (h - y)) < 1 and area < 0.9 * w * h:
            counts[AREA_OF_CORNERS] += 1


def normalize_segmentation(raw: Any, width: int, height: int, counts: Counter[str]) -> Any:
    """Return valid flat polygons, valid compressed RLE, or an empty value."""
    if not raw:
        return None
    if isinstance(raw, dict):
        return _normalize_rle(raw, width, height)
    is_one_polygon = not isinstance(raw[0], list) or all(len(point) == 2 for point in raw)  # flat, or [x, y] pairs
    polygons = []
    for polygon in [raw] if is_one_polygon else raw:
        points = np.asarray(polygon, dtype=float).ravel().tolist()  # Python's reductions are faster on so few values
        if len(points) < 6 or len(points) % 2 or not all(map(math.isfinite, points)) or not _spans_area(points):
            counts[DEGENERATE_POLYGON] += 1
        elif (extent := max(map(abs, points))) > 10 * max(width, height):  # pycocotools visits every pixel of an edge
            raise ValueError(f"its polygon reaches {extent:g}, far outside the {width}×{height} image")
        else:
            polygons.append(points)
    return polygons


def _spans_area(points: list[float]) -> bool:
    return len(set(points[0::2])) > 1 and len(set(points[1::2])) > 1


def _normalize_rle(raw: Annotation, width: int, height: int) -> Annotation:
    mask_height, mask_width = raw["size"]
    if (mask_width, mask_height) != (width, height):
        raise ValueError(f"its mask is {mask_width}×{mask_height}, but the image is {width}×{height}")
    counts = raw["counts"]
    # pycocotools does not check the sum, and decodes runs that are too short to uninitialized memory.
    runs = list(_decompress_runs(counts)) if isinstance(counts, str) else counts
    if sum(runs) != width * height or min(runs) < 0 or any(run % 1 for run in runs):
        raise ValueError(f"its mask's run lengths do not add up to the image's {width * height} pixels")
    if not isinstance(counts, str):
        counts = rle.frPyObjects({"size": [height, width], "counts": runs}, height, width)["counts"].decode()
    return {"size": [height, width], "counts": counts}


def _decompress_runs(text: str) -> Iterator[int]:
    """Yield the run lengths of COCO's compressed RLE.

    A character holds five bits and a continuation flag. From the fourth on, a run is relative to the one two before it.
    """
    run_count = value = shift = previous = before_previous = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or shift > 30:
            raise ValueError("its mask's counts are not compressed RLE")
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            run = value - (1 << shift if code & 0x10 else 0) + (before_previous if run_count > 2 else 0)
            yield run
            before_previous, previous, run_count, value, shift = previous, run, run_count + 1, 0, 0
    if shift:
        raise ValueError("its mask's counts are truncated")


def to_coco(samples: list[Sample], labels: Labels, root: Path) -> dict[str, Any]:
    """Build a valid COCO file. Ids count from 1, because pycocotools treats an annotation id of 0 as no match."""
    ids = dict(zip(labels.names, labels.values or [], strict=True))
    images: list[dict[str, Any]] = []
    annotations: list[Annotation] = []
    for image_id, sample in enumerate(samples, 1):
        width, height = sample.size
        name = sample.path.relative_to(root).as_posix()
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        for label, item in zip(sample.classes, sample.objects, strict=True):
            annotations.append(item | {"id": len(annotations) + 1, "image_id": image_id, "category_id": ids[label]})
    categories = [{"id": value, "name": name} for name, value in ids.items()]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}
