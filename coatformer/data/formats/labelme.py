"""labelme's JSON file per image."""

import base64
import io
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from ..listing import group_by_key, normalize_name
from ..objects import Annotation, box_to_polygons, compute_bounds, encode_rle, normalize_segmentation
from .detection import ImageAnnotations
from .per_image import BACKGROUND, IGNORE, PerImageFormat

Shape = dict[str, Any]

_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_POLYGON_TYPES = ("polygon", "rotation", "oriented_rectangle")
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(32) / 32)


class Labelme(PerImageFormat):
    name, description = "labelme", "labelme JSON files"

    def detect(self) -> bool:
        files = self.index.json_files
        invalid = set(self.filter_by_image_names([path for path, file in files.items() if file.error]))
        self.select_label_files([path for path, file in files.items() if "shapes" in file.content or path in invalid])
        candidates = [file for file in files.values() if "shapes" in file.content]
        # Beside class directories, files without any shape hold only labelme's flags.
        return any(file.content["shapes"] or file.error or not self.index.has_class_directories for file in candidates)

    def read_image_name(self, label_file: Path) -> str:
        return str(self.index.json_files[label_file].content.get("imagePath") or "")

    def parse_file(self, label_file: Path, image: Path) -> ImageAnnotations:
        _, content, signature, error = self.index.json_files[label_file]
        if error:
            raise ValueError(error)
        try:
            shapes = [shape for shape in content["shapes"] if _get_label(shape) != IGNORE]
            regions = [shape for shape in shapes if shape.get("shape_type") not in _TYPES_WITHOUT_AREA]
            objects = _build_objects(regions)
        except (KeyError, TypeError, AttributeError, IndexError, OverflowError) as cause:
            reason = f"a shape has no {cause}" if isinstance(cause, KeyError) else cause
            raise ValueError(f"it is not a valid labelme file: {reason}") from cause
        if len(regions) < len(shapes):
            self.skipped_counts["points and lines"] += len(shapes) - len(regions)
        size = content.get("imageWidth"), content.get("imageHeight")
        return ImageAnnotations(image, label_file, signature, objects, size)

    def convert_to_pixels(self, annotation: Annotation, size: tuple[int, int]) -> Annotation:
        """Rasterize an object that has bitmaps or holes, since polygons cannot express it."""
        if not annotation["bitmaps"] and not annotation["holes"]:
            return annotation
        mask = _rasterize_shapes(annotation["segmentation"], annotation["bitmaps"], size)
        holes = _rasterize_shapes(annotation["holes"], [], size)
        if (remainder := mask & ~holes).any():  # a background shape over the whole object is not a hole in it
            mask = remainder
        encoded = rle.encode(np.asfortranarray(mask, np.uint8))
        return annotation | {"bbox": None, "segmentation": encoded | {"counts": encoded["counts"].decode()}}


def _get_label(shape: Shape) -> str:
    if shape["label"] is None or not (label := normalize_name(str(shape["label"]))):
        raise ValueError("a shape has no label")
    return label.encode().decode()  # raises a ValueError for a lone surrogate, which JSON can hold


def _build_objects(shapes: list[Shape]) -> list[Annotation]:
    """Merge the shapes of one label and `group_id`. A background shape cuts a hole in the objects drawn before it."""
    groups: dict[str, list[Shape]] = {}
    first_indices: dict[str, int] = {}
    backgrounds = []
    for index, shape in enumerate(shapes, 1):
        if _get_label(shape) != BACKGROUND:
            key = f"{index}" if shape.get("group_id") is None else f"{_get_label(shape)} of group {shape['group_id']}"
            groups.setdefault(key, []).append(shape)
            first_indices.setdefault(key, index)
        elif shape.get("shape_type") != "mask" and (polygon := _build_polygon(shape)):
            backgrounds.append((index, polygon, compute_bounds([polygon])))
    objects = []
    for key, parts in groups.items():
        item = _build_object(parts) | {"id": key}
        later = [(polygon, box) for index, polygon, box in backgrounds if index > first_indices[key]]
        if later and item["segmentation"] is not None:
            overlaps = rle.iou([box for _, box in later], [item["bbox"] or [0, 0, 1e9, 1e9]], [0])[:, 0]
            item["holes"] = [polygon for (polygon, _), overlap in zip(later, overlaps, strict=True) if overlap]
        objects.append(item)
    return objects


def _build_object(shapes: list[Shape]) -> Annotation:
    by_type = group_by_key((str(shape.get("shape_type")), shape) for shape in shapes)
    bitmaps, rectangles = by_type.get("mask", []), by_type.get("rectangle", [])
    polygons = [_build_polygon(shape) for shape in shapes if shape.get("shape_type") != "mask"]
    box = compute_bounds(polygons) if any(polygons) else None
    if len(rectangles) == 1 and box:  # a rectangle around the group's other shapes is their box, not a part
        rectangle = _build_polygon(rectangles[0])
        if rle.iou([compute_bounds([rectangle])], [box], [0])[0, 0] > 0.8:
            polygons.remove(rectangle)
    segmentation = polygons if polygons or bitmaps else None
    return {"label": _get_label(shapes[0]), "bbox": box, "segmentation": segmentation, "bitmaps": bitmaps, "holes": []}


def _build_polygon(shape: Shape) -> list[float]:
    shape_type = shape.get("shape_type") or "polygon"
    points = [float(value) for x, y in shape["points"] for value in (x, y)]
    if shape_type == "rectangle":
        return box_to_polygons(compute_bounds([points]))[0]
    if shape_type == "circle":
        center, edge = complex(points[0], points[1]), complex(points[2], points[3])
        return (center + abs(edge - center) * _UNIT_CIRCLE).view(float).round(4).tolist()
    if shape_type not in _POLYGON_TYPES:
        raise ValueError(f"a shape is a '{shape_type}'. Draw it as a polygon, a rectangle or a circle")
    return points


def _rasterize_shapes(polygons: list[list[float]], bitmaps: list[Shape], size: tuple[int, int]) -> np.ndarray:
    """Return the union as a boolean mask. A bitmap, from labelme's AI tools, is a PNG placed at its first point."""
    canvas = Image.new("1", size)
    for shape in bitmaps:
        try:
            bitmap = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
            x, y = shape["points"][0][:2]
            canvas.paste(1, (int(x), int(y)), Image.fromarray(np.asarray(bitmap.convert("L")) > 0))
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError("its mask is not a valid PNG") from error
    mask = np.asarray(canvas.convert("L")) > 0
    if valid := normalize_segmentation(polygons, *size, Counter()):
        mask |= rle.decode(encode_rle(valid, *size)) > 0
    return mask
