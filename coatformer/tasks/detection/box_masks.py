"""Objects' masks, kept within their boxes until they become RLE. mmdet would hold every one at the image's size."""

import math
from collections.abc import Sequence

import numpy as np

from ...data.run_lengths import RLE, encode_region

MASK_SIZE = 28


def encode_box_mask(probabilities: np.ndarray, box: list[float], shape: tuple[int, int]) -> RLE:
    """The RLE of what mmdet would paste into an image of this height and width, without that image."""
    height, width = shape
    left, top = (max(0, math.floor(side) - 1) for side in box[:2])
    right, bottom = min(width, math.ceil(box[2]) + 1), min(height, math.ceil(box[3]) + 1)
    rows = _compute_interpolation_weights(np.arange(top, bottom) + 0.5, box[1], box[3], probabilities.shape[0])
    columns = _compute_interpolation_weights(np.arange(left, right) + 0.5, box[0], box[2], probabilities.shape[1])
    return encode_region((columns @ (rows @ probabilities).T >= 0.5).T, (left, top), shape)


def resample_mask(mask: np.ndarray, box: Sequence[float], target: Sequence[float]) -> np.ndarray:
    """Resample a mask that spans `box` to one that spans `target`."""
    coordinates = (np.arange(MASK_SIZE) + 0.5) / MASK_SIZE
    columns, rows = (
        _compute_interpolation_weights(
            target[i] + coordinates * (target[i + 2] - target[i]), box[i], box[i + 2], mask.shape[1 - i]
        )
        for i in (0, 1)
    )
    return rows @ mask @ columns.T


def _compute_interpolation_weights(coordinates: np.ndarray, start: float, end: float, cells: int) -> np.ndarray:
    """(coordinates, cells): linear weights of the cells that span from `start` to `end`, with nothing outside them."""
    position = (coordinates - start) / max(end - start, 1e-6) * cells - 0.5
    return (1 - np.abs(position[:, None] - np.arange(cells))).clip(0).astype(np.float32)
