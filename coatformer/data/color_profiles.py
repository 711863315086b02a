"""Conversion of images with an embedded ICC profile to sRGB, as a color-managed viewer does it."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

_COLOR_MODES = {"RGB": "RGB", "RGBA": "RGB", "P": "RGB", "L": "L", "LA": "L", "CMYK": "CMYK"}
_TEST_COLORS = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)
_TOLERANCE = 2  # of 255 levels, by which the variants of the sRGB profile differ


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply the image's ICC profile. Return `image` itself if that is absent, invalid or equivalent to sRGB."""
    profile, mode = image.info.get("icc_profile"), _COLOR_MODES.get(image.mode)
    if not isinstance(profile, bytes) or not mode or not (transform := _build_transform(profile, mode)):
        return image
    with_alpha = image.convert("RGBA") if image.has_transparency_data else None
    converted = transform.apply((with_alpha or image).convert(mode))
    if with_alpha:
        converted.putalpha(with_alpha.getchannel("A"))
    return converted


@functools.lru_cache(32)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # viewers also ignore a profile that is damaged, or is for another mode
        return None
    colors = Image.fromarray(_TEST_COLORS).convert(mode)
    difference = np.asarray(transform.apply(colors), int) - np.asarray(colors.convert("RGB"))
    return transform if np.abs(difference).max() > _TOLERANCE else None
