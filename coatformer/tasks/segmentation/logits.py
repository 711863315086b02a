"""Each pixel's class, for one image, whole or in tiles. mmseg would hold every class's logits at the image's size."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...runtime.arrays import Array, ArrayBackend, Shape
from ...runtime.resampling import compute_linear_positions
from ...weights.tiling import Tiling
from ..openmmlab_base.processing import Metainfo, create_metainfo

_MAX_LOGIT_COUNT = 2**22


@dataclass
class LogitDecoder:
    """`network` maps an input (1, 3, height, width) to logits (1, channels, height, width)."""

    network: Callable[[Array, Metainfo], Array]
    tiling: Tiling | None
    backend: ArrayBackend
    align_corners: bool

    def predict_classes(self, inputs: Array, metainfo: Metainfo, threshold: float) -> tuple[Array, Array | None]:
        """Return the uint8 class of each pixel of the original image, and with two classes also its margin.

        The margin is the second class's logit minus the first's. `threshold` is the second's minimum probability.
        """
        backend, shape = self.backend, metainfo["ori_shape"]
        values = self._compute_logits(inputs, metainfo, self._reduce_logits)
        if values.ndim == 2:
            return backend.resize_nearest(values, shape), None
        if len(values) > 1:
            return resize_and_argmax(values, shape, self.align_corners, backend), None
        (margin,) = backend.resize_bilinear(values, shape, self.align_corners)
        with np.errstate(divide="ignore"):
            return backend.compare_greater(margin, float(np.log(threshold) - np.log(1 - threshold))), margin

    def compute_probabilities(self, inputs: Array, metainfo: Metainfo) -> np.ndarray:
        logits = self._compute_logits(inputs, metainfo, lambda logits: logits)
        if len(logits) == 1:  # it is the margin
            logits = logits[[0, 0]]
            logits[0] = 0
        logits = self.backend.resize_bilinear(logits, metainfo["ori_shape"], self.align_corners)
        return self.backend.to_numpy(self.backend.compute_softmax(logits, 0))

    def _reduce_logits(self, logits: Array) -> Array:
        """Return the margin (1, h, w) of two classes, a tile's classes (h, w), or else the logits."""
        if len(logits) <= 2:
            return logits[1:] - logits[:1] if len(logits) == 2 else logits
        return self.backend.compute_argmax(logits) if self.tiling else logits

    def _compute_logits(self, inputs: Array, metainfo: Metainfo, reduce: Callable[[Array], Array]) -> Array:
        """At the size of the input without its padding. Each tile's logits are reduced as they come."""
        _, right, _, bottom = metainfo.get("img_padding_size") or metainfo.get("padding_size") or (0, 0, 0, 0)
        height, width = inputs.shape[2] - bottom, inputs.shape[3] - right
        if not self.tiling:
            return reduce(self.network(inputs, metainfo)[0, :, :height, :width])
        output = None
        for (left, top, right, bottom), (x0, y0, x1, y1) in self.tiling.compute_tiles(width, height):
            shape = bottom - top, right - left
            logits = self.network(inputs[..., top:bottom, left:right], create_metainfo(shape, shape, shape))
            core = reduce(logits[0, :, y0 - top : y1 - top, x0 - left : x1 - left])
            output = self.backend.allocate_like(core, (*core.shape[:-2], height, width)) if output is None else output
            output[..., y0:y1, x0:x1] = core
        return output


def resize_and_argmax(logits: Array, shape: Shape, align_corners: bool, backend: ArrayBackend) -> Array:
    """(classes, h, w) → the class of each pixel after bilinear resizing to `shape`.

    Between four positions that agree, their class wins everywhere. Only the other pixels are interpolated.
    """
    class_count, height, width = logits.shape
    if class_count * shape[0] * shape[1] <= _MAX_LOGIT_COUNT:
        return backend.compute_argmax(backend.resize_bilinear(logits, shape, align_corners))
    vectors = backend.to_vectors(logits)
    best = backend.compute_argmax(vectors.T).reshape(height, width)
    is_boundary = best != best
    is_boundary[:-1] |= best[:-1] != best[1:]
    is_boundary[:, :-1] |= best[:, :-1] != best[:, 1:]
    is_boundary[:-1, :-1] |= best[:-1, :-1] != best[1:, 1:]
    (top, bottom, y_weights), (left, right, x_weights) = (
        map(backend.from_numpy, compute_linear_positions(length, new_length, align_corners))
        for length, new_length in zip((height, width), shape, strict=True)
    )
    classes, chunk_length = backend.take_rows(best[:, left], top), max(1, _MAX_LOGIT_COUNT // class_count)
    boundary_rows, boundary_columns = backend.find_nonzero(backend.take_rows(is_boundary[:, left], top))
    for start in range(0, len(boundary_rows), chunk_length):
        y, x = boundary_rows[start : start + chunk_length], boundary_columns[start : start + chunk_length]
        first, second, weights = left[x], right[x], x_weights[x, None]
        upper, lower = (
            backend.interpolate(
                backend.take_rows(vectors, offsets + first), backend.take_rows(vectors, offsets + second), weights
            )
            for offsets in (top[y] * width, bottom[y] * width)
        )
        classes[y, x] = backend.compute_argmax(backend.interpolate(upper, lower, y_weights[y, None]).T)
    return classes
