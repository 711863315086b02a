"""Conversion between mask files, which hold the user's values, and maps of class indices."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from .description import Appearance, Labels
from .images import decode_image

IGNORE_INDEX = 255
"""The class index that losses and metrics ignore, whichever value the user's masks have for it."""
WHITE = 0xFFFFFF
TRANSPARENT = 0xFF000000
"""The value of a fully transparent pixel, whichever color it has."""
_MAX_MASK_COLORS = 32


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """(..., 3) → 0xRRGGBB. A fourth channel, of opacity, goes into the high byte as transparency."""
    channels = colors.astype(np.uint32)
    packed = channels[..., 0] << 16 | channels[..., 1] << 8 | channels[..., 2]
    return packed | (255 - channels[..., 3]) << 24 if colors.shape[-1] == 4 else packed


def unpack_colors(values: np.ndarray) -> np.ndarray:
    """0xRRGGBB → (..., 3), or (..., 4) if any has transparency."""
    opacity = [255 - (values >> 24)] if values.max() > WHITE else []
    return np.stack([values >> 16 & 255, values >> 8 & 255, values & 255, *opacity], -1).astype(np.uint8)


def format_mask_value(value: int, by_color: bool) -> str:
    if by_color and value > WHITE:
        return "clear" if value == TRANSPARENT else f"#{value & WHITE:06x}{255 - (value >> 24):02x}"
    return f"#{value:06x}" if by_color else str(value)


def uses_alpha(labels: Labels) -> bool:
    return labels.colour_masks and max(labels.values or [0]) > WHITE


def get_pixel_values(mask: Image.Image, by_color: bool, alpha: bool = False) -> np.ndarray:
    """Return each pixel's packed color if `by_color`, and otherwise its palette index or gray level."""
    if by_color:
        return pack_colors(np.asarray(mask.convert("RGBA"))[..., : 3 + alpha])
    values = np.asarray(mask.convert("L") if mask.mode == "1" else mask)
    return values[..., 0] if values.ndim == 3 else values


def read_mask(path: Path | str, labels: Labels, values: Sequence[int | None] | None = None) -> np.ndarray:
    """Return a map of class indices, with `IGNORE_INDEX` for any other value. `values` is `Sample.mask_values`."""
    pixel_values = get_pixel_values(decode_image(path).image, labels.colour_masks, uses_alpha(labels))
    if uses_alpha(labels):
        pixel_values = np.minimum(pixel_values, TRANSPARENT)
    value_index_pairs = sorted((value, i) for i, value in enumerate(values or labels.values or ()) if value is not None)
    class_values, class_indices = np.array(value_index_pairs).T
    if pixel_values.dtype == np.uint8 and 0 <= class_values[0] <= class_values[-1] < 256:
        table = np.full(256, IGNORE_INDEX, np.uint8)
        table[class_values] = class_indices
        return table[pixel_values]
    positions = np.searchsorted(class_values, pixel_values).clip(max=len(class_values) - 1)
    return np.where(
        class_values[positions] == pixel_values, class_indices.astype(np.uint8)[positions], IGNORE_INDEX
    ).astype(np.uint8)


def to_user_mask(classes: np.ndarray, labels: Labels) -> Image.Image:
    """Convert a map of class indices to an image with the mode and the values of the user's masks."""
    class_values = np.array(labels.values)
    if labels.colour_masks:
        return Image.fromarray(unpack_colors(class_values)[classes])
    if class_values.max() < 256:
        mask = Image.fromarray(classes.astype(np.uint8, copy=False)).point(np.resize(class_values % 256, 256).tolist())
    else:
        mask = Image.fromarray(class_values.astype(np.uint16)[classes])
    if labels.palette:
        palette = np.zeros((256, 3), np.uint8)
        palette[class_values] = unpack_colors(np.array(labels.palette))
        mask.putpalette(palette.tobytes())
    return mask


def classify_appearance(image: Image.Image) -> Appearance:
    """Classify by the number of colors: few is a mask, and many a photo. A drawing or a uniform image is neither."""
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA"):
        return "photo" if len(np.unique(np.asarray(image)[::4, ::4])) > _MAX_MASK_COLORS else ""
    if (colors := image.getcolors(256)) is None:
        return "photo"
    if len(colors) > _MAX_MASK_COLORS:
        return "photo" if 2 * max(count for count, _ in colors) < image.width * image.height else ""
    return "mask" if len(colors) > 1 and image.format != "JPEG" else ""
