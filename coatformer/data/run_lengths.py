"""COCO's compressed run-length encoding of masks, in NumPy, for prediction without pycocotools.

The runs go down the columns, and start with background. In the text, each run length after the third is the difference
from that two before it, in signed groups of 5 bits, lowest first. A character is 48 + a group, + 32 if another follows.
"""

from typing import Any

import numpy as np

RLE = dict[str, Any]

_GROUP_INDICES = np.arange(7)  # enough for 2³⁴ pixels


def encode_mask(mask: np.ndarray) -> RLE:
    """Encode a boolean mask (height, width)."""
    return encode_region(mask, (0, 0), (mask.shape[0], mask.shape[1]))


def encode_region(region: np.ndarray, corner: tuple[int, int], shape: tuple[int, int]) -> RLE:
    """Encode a mask of `shape` that is empty outside the boolean `region`, whose top left pixel (x, y) is `corner`."""
    (left, top), (height, width) = corner, shape
    columns = np.zeros((region.shape[1], region.shape[0] + 2), bool)
    columns[:, 1:-1] = region.T
    column, row = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), len(region) + 1)
    changes, change_counts = np.unique((column + left) * height + row + top, return_counts=True)
    changes = changes[(change_counts == 1) & (changes < height * width)]  # a run may go on into the next column
    edges = np.concatenate([[0], changes, [height * width]])
    return {"size": [int(height), int(width)], "counts": _compress_counts(edges[1:] - edges[:-1])}


def decode_region(encoded: RLE) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the boolean mask within its bounding box, and that box's top left pixel (x, y)."""
    height, edges = encoded["size"][0], _decompress_counts(encoded["counts"]).cumsum()
    edges = edges[: len(edges) // 2 * 2]  # the start and the end of each foreground run
    if not len(edges):
        return np.zeros((0, 0), bool), (0, 0)
    left, right = int(edges[0] // height), int(-(-edges[-1] // height))
    counts = np.diff(edges, prepend=left * height, append=right * height)
    columns = (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(right - left, height)
    rows = np.flatnonzero(columns.any(0))
    top, bottom = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
    return columns[:, top:bottom].T, (left, top)


def _compress_counts(counts: np.ndarray) -> str:
    values = counts.copy()
    values[3:] -= counts[1:-2]
    shifted = values[:, None] >> 5 * _GROUP_INDICES
    has_next = (shifted < -16) | (shifted > 15)
    is_written = np.ones_like(has_next)
    is_written[:, 1:] = has_next[:, :-1]
    return (48 + (shifted & 31) + 32 * has_next)[is_written].astype(np.uint8).tobytes().decode()


def _decompress_counts(text: str | bytes) -> np.ndarray:
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    (last_indices,) = np.nonzero(codes < 32)
    first_indices = np.concatenate([[0], last_indices[:-1] + 1])
    groups = codes & 31
    groups[last_indices] -= 2 * (groups[last_indices] & 16)  # the sign bit
    group_indices = np.arange(len(codes)) - first_indices.repeat(last_indices + 1 - first_indices)
    counts = np.add.reduceat(groups << 5 * group_indices, first_indices)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
