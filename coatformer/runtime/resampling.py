"""Resizing in NumPy, with the results of the OpenCV and PyTorch kernels that a model was validated with."""

import numpy as np

_WEIGHT_SCALE = 2**11  # OpenCV's fixed-point unit for 8-bit images
_CHUNK_LENGTH = 16


def compute_linear_positions(
    length: int, new_length: int, align_corners: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new position along an axis, return the preceding index, the next index, and the weight of the next."""
    if align_corners:
        coordinates = np.linspace(0, length - 1, new_length)
    else:
        coordinates = ((np.arange(new_length) + 0.5) * (length / new_length) - 0.5).clip(0, length - 1)
    indices = coordinates.astype(np.int64)
    return indices, np.minimum(indices + 1, length - 1), (coordinates - indices).astype(np.float32)


def resize_linear(pixels: np.ndarray, size: tuple[int, int], by_area: bool = False) -> np.ndarray:
    """`cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)`, for uint8 pixels (height, width, channels).

    `by_area` selects the weights with which `cv2.INTER_AREA` enlarges.
    """
    height, width, channel_count = pixels.shape
    top, bottom, top_weights, bottom_weights = _compute_fixed_point_weights(height, size[1], by_area)
    left, right, left_weights, right_weights = _compute_fixed_point_weights(width, size[0], by_area)
    left, right = ((channel_count * columns[:, None] + np.arange(channel_count)).ravel() for columns in (left, right))
    left_weights, right_weights = left_weights.repeat(channel_count), right_weights.repeat(channel_count)
    source_rows, resized = pixels.reshape(height, -1), np.empty((size[1], size[0] * channel_count), np.uint8)
    for start in range(0, size[1], _CHUNK_LENGTH):  # a chunk's intermediate values stay in the cache
        chunk = slice(start, start + _CHUNK_LENGTH)
        rows = source_rows[np.concatenate([top[chunk], bottom[chunk]])]
        values = rows.take(left, 1) * left_weights
        values += rows.take(right, 1) * right_weights
        values >>= 4
        values *= np.concatenate([top_weights[chunk], bottom_weights[chunk]])[:, None]
        values >>= 16
        upper, lower = values.reshape(2, -1, len(left))
        resized[chunk] = (upper + lower + 2) >> 2
    return resized.reshape(size[1], size[0], channel_count)


def _compute_fixed_point_weights(length: int, new_length: int, by_area: bool) -> tuple[np.ndarray, ...]:
    """Return the preceding and the next index of each new position, and their weights."""
    positions, factor = np.arange(new_length), new_length / length
    if by_area:
        indices = (positions * (1 / factor)).astype(np.int64)
        fractions = (positions + 1 - (indices + 1) * factor).clip(0).astype(np.float32) % 1
    else:
        coordinates = ((positions + 0.5) * (1 / factor) - 0.5).astype(np.float32)
        indices, fractions = np.floor(coordinates).astype(np.int64), coordinates - np.floor(coordinates)
    weights = np.rint(np.stack([1 - fractions, fractions]) * _WEIGHT_SCALE).astype(np.int32)
    return indices.clip(0, length - 1), (indices + 1).clip(0, length - 1), *weights


def resize_area(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)`, except that a near-tie may round the other way."""
    height, width, channel_count = pixels.shape
    if size[0] > width or size[1] > height:
        return resize_linear(pixels, size, by_area=True)
    resized = np.empty((size[1], size[0], channel_count), np.uint8)
    column_chunks = _list_area_weights(width, size[0])
    # OpenCV rounds ties up if it halves both sides, and to even otherwise.
    bias = np.float32(1 / 8 if (width, height) == (2 * size[0], 2 * size[1]) else 0)
    for target_rows, source_rows, row_weights in _list_area_weights(height, size[1]):
        rows = row_weights @ pixels[source_rows].reshape(-1, width * channel_count).astype(np.float32)
        planes = rows.reshape(-1, width, channel_count).transpose(0, 2, 1).reshape(-1, width)
        planes = np.concatenate([planes[:, source] @ weights.T for _, source, weights in column_chunks], 1)
        resized[target_rows] = np.rint(planes + bias).reshape(-1, channel_count, size[0]).transpose(0, 2, 1)
    return resized


def _list_area_weights(length: int, new_length: int) -> list[tuple[slice, slice, np.ndarray]]:
    """Return blocks of the banded matrix of each new pixel's overlaps: their rows, their columns and their values."""
    edges, blocks = np.arange(new_length + 1) * length / new_length, []
    for start in range(0, new_length, _CHUNK_LENGTH):
        block_edges = edges[start : start + _CHUNK_LENGTH + 1, None]
        first, end = int(block_edges[0, 0]), int(np.ceil(block_edges[-1, 0]))
        overlaps = np.diff((block_edges - np.arange(first, end)).clip(0, 1), axis=0)
        weights = (overlaps * new_length / length).astype(np.float32)
        blocks.append((slice(start, start + len(weights)), slice(first, end), weights))
    return blocks
