"""Conversion of an object's mask to polygons, for the formats that have no RLE."""

import cv2
import numpy as np
from pycocotools import mask as rle
from scipy.spatial import KDTree

from ..objects import Annotation, box_to_polygons, encode_rle

_SIMPLIFICATION_TOLERANCE = 1  # pixels
_MIN_SIMPLIFIED_IOU = 0.98


def trace_polygons(item: Annotation) -> list[np.ndarray]:
    """Return the vertices (n, 2) of each connected part of `item`'s mask, or of its box if the mask is empty.

    The polygons are simplified, so that a person can edit them, unless that would change a small or thin mask.
    """
    mask = item["segmentation"]
    if not rle.area(mask):
        return [np.reshape(box_to_polygons(item["bbox"]), (4, 2))]
    x, y, width, height = rle.toBbox(mask).astype(int)
    # OpenCV traces the centers of pixels. At twice the size, those round to the corners of the original pixels.
    enlarged = rle.decode(mask)[y : y + height, x : x + width].repeat(2, 0).repeat(2, 1)
    contours, hierarchy = cv2.findContours(enlarged, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings = [(contour + 1) // 2 + np.array([x, y], np.int32) for contour in contours]

    def assemble_polygons(tolerance: float) -> list[np.ndarray]:
        rings_by_part: dict[int, list[np.ndarray]] = {}
        for index, (ring, (*_, parent)) in enumerate(zip(rings, hierarchy[0], strict=True)):
            vertices = cv2.approxPolyDP(ring, tolerance, closed=True)
            rings_by_part.setdefault(index if parent < 0 else parent, []).append(
                (vertices if len(vertices) > 2 else ring)[:, 0]
            )
        return list(map(join_rings, rings_by_part.values()))

    simplified = assemble_polygons(_SIMPLIFICATION_TOLERANCE)
    rasterized = encode_rle([polygon.ravel().tolist() for polygon in simplified], *mask["size"][::-1])
    return simplified if rle.iou([rasterized], [mask], [0])[0, 0] >= _MIN_SIMPLIFIED_IOU else assemble_polygons(0)


def join_rings(rings: list[np.ndarray]) -> np.ndarray:
    """Join holes or separate parts into one polygon, by edges that are traversed twice and so enclose no area."""
    main_ring, *others = sorted(rings, key=len, reverse=True)
    tree, segments = KDTree(main_ring), [[vertex] for vertex in main_ring]
    for ring in others:
        distances, nearest_indices = tree.query(ring)
        start = distances.argmin()
        segments[nearest_indices[start]] += [*ring[start:], *ring[: start + 1], main_ring[nearest_indices[start]]]
    return np.concatenate(segments)
