"""Tiled input, for images whose objects would vanish if they were downscaled to the network's input size."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Tile(NamedTuple):
    box: Box
    core: Box
    """The region that is nearer to this tile's center than to any other's. The cores partition the image."""


@dataclass(frozen=True)
class Tiling:
    """An image is resized by `factor`, and split into squares of `size` that overlap by at least `overlap`."""

    size: int
    factor: float
    overlap: int

    def __post_init__(self) -> None:
        if not (0 < self.factor <= 1 and 0 <= 2 * self.overlap <= self.size):
            raise ValueError(f"{self} needs a factor up to 1, and an overlap of at most half its size")

    def compute_tiles(self, width: int, height: int) -> list[Tile]:
        """`width` and `height` are those of the resized image."""
        spans = itertools.product(self._compute_spans(height), self._compute_spans(width))
        return [Tile((x[0], y[0], x[1], y[1]), (x[2], y[2], x[3], y[3])) for y, x in spans]

    def _compute_spans(self, length: int) -> list[tuple[int, int, int, int]]:
        size = min(self.size, length)
        starts = np.linspace(0, length - size, 1 + math.ceil((length - size) / (self.size - self.overlap))).round()
        edges = [0, *((starts[1:] + starts[:-1] + size) // 2), length]
        return [(int(start), int(start) + size, int(edges[i]), int(edges[i + 1])) for i, start in enumerate(starts)]


def scale_size(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))
