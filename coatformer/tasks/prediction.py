"""The prediction for one image."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..data.run_lengths import decode_region


@dataclass
class Prediction:
    """A field that the model does not produce is None."""

    records: list[dict[str, Any]] = field(default_factory=list)
    """A classifier's one record, or a detector's one for each object, as in `predictions.json` but without `file`."""
    classes: np.ndarray | None = None
    """A segmenter's map of class indices, at the image's own size."""
    boxes: np.ndarray | None = None
    """(objects, 4): x1, y1, x2 and y2, in the image's pixels."""
    scores: np.ndarray | None = None
    labels: np.ndarray | None = None
    """Each object's class index."""
    embedding: np.ndarray | None = None
    """The pooled features of a classifier or a backbone."""
    mask_shape: tuple[int, int] | None = field(default=None, repr=False)
    compute_probabilities: Callable[[], np.ndarray | None] = field(default=lambda: None, repr=False)

    @functools.cached_property
    def masks(self) -> np.ndarray | None:
        """(objects, height, width) of booleans. They are decoded on first access, as they can take gigabytes."""
        if self.mask_shape is None:
            return None
        masks = np.zeros((len(self.records), *self.mask_shape), bool)
        for mask, record in zip(masks, self.records, strict=True):
            region, (left, top) = decode_region(record["segmentation"])
            mask[top : top + region.shape[0], left : left + region.shape[1]] = region
        return masks

    @functools.cached_property
    def probabilities(self) -> np.ndarray | None:
        """A classifier's (classes,), or a segmenter's (classes, height, width), which takes a second pass."""
        return self.compute_probabilities()
