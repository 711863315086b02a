"""Detection in tiles, and merging the tiles' detections."""

from collections.abc import Callable, Iterator

import numpy as np

from ...runtime.arrays import Array, ArrayBackend
from ...weights.tiling import Tile, Tiling
from ..openmmlab_base.processing import Metainfo, create_metainfo, round_up_shape
from .box_masks import MASK_SIZE, resample_mask

Instances = dict[str, np.ndarray]
"""`bboxes`, `scores`, `labels` and perhaps `masks`: probabilities within each box, or booleans at the image's size."""
DetectFn = Callable[[Array, Metainfo], Instances]
"""Runs a detector on one input, and returns its objects in the coordinates of `ori_shape`."""

_EDGE_MARGIN = 3  # pixels. A box that ends this close to its tile's edge is truncated.
_MATCH_IOU = 0.5  # between two tiles' boxes of one object, within the tiles' overlap


def select_instances(instances: Instances, index: np.ndarray | list[int]) -> Instances:
    return {key: values[index] for key, values in instances.items()}


def unscale_boxes(boxes: np.ndarray, metainfo: Metainfo) -> np.ndarray:
    return boxes / np.array([*metainfo["scale_factor"]] * 2, np.float32)


def predict_tiles(
    detect: DetectFn, tiling: Tiling, backend: ArrayBackend, inputs: Array, metainfo: Metainfo
) -> Instances:
    """Return the detections in the coordinates of the original image."""
    tiles = tiling.compute_tiles(*metainfo["img_shape"][::-1])
    instances = _merge_tile_instances([_predict_tile(detect, backend, inputs, tile) for tile in tiles], tiles)
    return instances | {"bboxes": unscale_boxes(instances["bboxes"], metainfo)}


def _predict_tile(detect: DetectFn, backend: ArrayBackend, inputs: Array, tile: Tile) -> Instances:
    """Return the objects whose centers lie in or near the tile's core, in the coordinates of `inputs`."""
    left, top, right, bottom = tile.box
    shape = bottom - top, right - left
    crop = backend.pad_to_shape(inputs[..., top:bottom, left:right], round_up_shape(shape, 32), 0)
    instances = detect(crop, create_metainfo(shape, shape, crop.shape[2:]))
    if "masks" in instances and instances["masks"].dtype.kind != "f":  # they have the tile's size
        pairs = zip(instances["masks"], instances["bboxes"].tolist(), strict=True)
        masks = [resample_mask(mask, [0, 0, *shape[::-1]], box) for mask, box in pairs]
        instances["masks"] = np.array(masks, np.float32).reshape(-1, MASK_SIZE, MASK_SIZE)
    boxes = instances["bboxes"] = instances["bboxes"] + np.array([left, top, left, top], np.float32)
    centers, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    core, margin = np.array(tile.core, np.float32), _EDGE_MARGIN + sides / 8
    return select_instances(instances, ((centers >= core[:2] - margin) & (centers <= core[2:] + margin)).all(1))


def _merge_tile_instances(tile_instances: list[Instances], tiles: list[Tile]) -> Instances:
    """Return each object once, by descending score.

    Boxes of two tiles belong to one object if they match within the tiles' overlap. The best of them is kept, and if
    all are truncated, they are joined.
    """
    counts = [len(instances["scores"]) for instances in tile_instances]
    instances = {key: np.concatenate([item[key] for item in tile_instances]) for key in tile_instances[0]}
    order = np.argsort(-instances["scores"], kind="stable")
    instances, tile_indices = select_instances(instances, order), np.arange(len(tiles)).repeat(counts)[order]
    windows = np.array([tile.box for tile in tiles], np.float32)
    window, image_box = windows[tile_indices], np.concatenate([windows[0, :2], windows[-1, 2:]])
    is_truncated = ((np.abs(instances["bboxes"] - window) <= _EDGE_MARGIN) & (window != image_box)).any(1).tolist()

    groups = {i: [i] for i in range(len(order))}
    indices_by_tile = np.split(np.argsort(tile_indices, kind="stable"), np.cumsum(counts)[:-1])
    for a, b in sorted(_find_matching_pairs(instances, indices_by_tile, windows), key=sum):  # the highest scores first
        if not {*tile_indices[groups[a]].tolist()} & {*tile_indices[groups[b]].tolist()}:
            members = sorted(groups[a] + groups[b])
            groups |= dict.fromkeys(members, members)
    keep_indices = []
    for members in (members for i, members in groups.items() if i == members[0]):
        keep_indices.append(best := next((i for i in members if not is_truncated[i]), members[0]))
        if is_truncated[best] and len(members) > 1:
            _join_instances(instances, members)
    instances = select_instances(instances, keep_indices)
    return select_instances(instances, np.argsort(-instances["scores"], kind="stable"))


def _find_matching_pairs(
    instances: Instances, indices_by_tile: list[np.ndarray], windows: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices into `instances`."""
    boxes, labels = instances["bboxes"], instances["labels"]
    for first, window in enumerate(windows):
        lows, highs = np.maximum(window[:2], windows[first + 1 :, :2]), np.minimum(window[2:], windows[first + 1 :, 2:])
        for offset in np.flatnonzero((lows < highs).all(1)):
            a, b = indices_by_tile[first], indices_by_tile[first + 1 + offset]
            low, high = np.tile(lows[offset], 2), np.tile(highs[offset], 2)
            is_match = _compute_ious(boxes[a].clip(low, high), boxes[b].clip(low, high)) > _MATCH_IOU
            i, j = np.nonzero(is_match & (labels[a, None] == labels[b]))
            yield from zip(a[i].tolist(), b[j].tolist(), strict=True)


def _compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(first boxes, second boxes). That of two empty boxes is 0."""
    a, b = first.T[:, :, None], second.T
    width, height = ((np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i])).clip(0) for i in (0, 1))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union.clip(1e-12)


def _join_instances(instances: Instances, members: list[int]) -> None:
    """Replace the first of `members` with their union."""
    boxes = instances["bboxes"][members]
    union = np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
    if "masks" in instances:
        pairs = zip(instances["masks"][members], boxes.tolist(), strict=True)
        instances["masks"][members[0]] = np.max([resample_mask(mask, box, union.tolist()) for mask, box in pairs], 0)
    instances["bboxes"][members[0]] = union
