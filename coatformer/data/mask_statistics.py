"""The values in one mask file, and their pixel counts."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .images import decode_image
from .masks import TRANSPARENT, WHITE, get_pixel_values, pack_colors

GRAY = 0x010101


@dataclass
class MaskStatistics:
    """The lists are parallel, with an entry for each distinct pixel. A value recurs if its transparency varies."""

    size: tuple[int, int]
    orientation: int
    is_lossy: bool
    has_palette: bool
    values: list[int] | None
    """Palette indices or gray levels; None for a true-color mask."""
    colors: list[int]
    transparency: list[int]
    pixel_counts: list[int]
    gradient_counts: list[int]
    """How many of the pixels have a lower value on one side and a higher on the other, as interpolated ones do."""

    def get_values(self, by_color: bool) -> list[int]:
        return self.colors if by_color or self.values is None else self.values

    def needs_alpha(self) -> bool:
        """Whether some pixels differ only in their transparency."""
        pairs = set(zip(self.colors, self.transparency, strict=True))
        transparent = {color for color, transparency in pairs if transparency == 255}
        is_one_color = len(set(self.colors)) == 1 < len(pairs)
        return is_one_color or any(color in transparent for color, transparency in pairs if transparency < 255)

    def merge_alpha(self) -> "MaskStatistics":
        """Return the statistics with the transparency packed into the colors."""
        colors = [
            min(t << 24 | color & WHITE, TRANSPARENT) for color, t in zip(self.colors, self.transparency, strict=True)
        ]
        return replace(self, has_palette=False, values=None, colors=colors)


def compute_mask_statistics(path: Path) -> MaskStatistics:
    decoded = decode_image(path)
    mask = decoded.image
    is_true_color = mask.mode in ("RGB", "RGBA", "CMYK", "LA") or (mask.mode == "L" and mask.has_transparency_data)
    array = get_pixel_values(mask, is_true_color, alpha=True)
    unique, counts = np.unique(array, return_counts=True)
    gradient_counts = np.zeros_like(counts)
    if len(unique) > 2:
        gradient_counts = np.bincount(
            np.searchsorted(unique, array[_find_gradient_pixels(array)]), minlength=len(unique)
        )
    values: list[int] | None = [int(value) if value % 1 == 0 else value for value in unique.tolist()]
    packed = unique
    if mask.mode == "P":
        strip = mask.crop((0, 0, len(unique), 1))  # which keeps the palette and its transparency
        strip.putdata(unique.tolist())
        packed = pack_colors(np.asarray(strip.convert("RGBA"))[0])
    if is_true_color or mask.mode == "P":
        colors, transparency = (packed & WHITE).tolist(), (packed >> 24).tolist()
    else:
        colors, transparency = [value * GRAY for value in values or ()], [0] * len(unique)
    if is_true_color:
        values = [color & 255 for color in colors] if all(map(is_gray, colors)) else None
    columns = values, colors, transparency, counts.tolist(), gradient_counts.tolist()
    return MaskStatistics(mask.size, decoded.orientation, mask.format in ("JPEG", "MPO"), mask.mode == "P", *columns)


def is_gray(color: int) -> bool:
    return color == (color & 255) * GRAY


def _find_gradient_pixels(array: np.ndarray) -> np.ndarray:
    is_gradient = np.zeros(array.shape, bool)
    for lines, marks in ((array, is_gradient), (array.T, is_gradient.T)):
        for ordered, marked in ((lines, marks), (lines[::-1], marks[::-1])):
            rises, non_decreasing = ordered[:-1] < ordered[1:], ordered[:-1] <= ordered[1:]
            marked[1:-1] |= rises[:-1] & rises[1:]
            # An enlarged mask has bands of up to three pixels.
            marked[3:-3] |= (
                (ordered[:-6] < ordered[3:-3])
                & (ordered[3:-3] < ordered[6:])
                & non_decreasing[2:-3]
                & non_decreasing[3:-2]
            )
    return is_gradient
