"""A classifier's preprocessing for evaluation and prediction: timm's, in Pillow and NumPy."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

_LARGE_IMAGE_PIXELS = 10**6


class CenterCropTransform:
    """It takes the arguments of `timm.data.create_transform`, with their defaults, and returns (3, height, width)."""

    def __init__(
        self,
        input_size: int | Sequence[int] = 224,
        interpolation: str = "bilinear",
        crop_pct: float | None = None,
        crop_mode: str | None = None,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
    ) -> None:
        height, width = (input_size, input_size) if isinstance(input_size, int) else input_size[-2:]
        self.crop_size, self.crop_mode = (width, height), crop_mode
        self.target_size = [math.floor(side / (crop_pct or 0.875)) for side in self.crop_size]
        self.resampling = Image.Resampling[interpolation.upper()]
        self.fill = tuple(round(255 * value) for value in mean) if crop_mode == "border" else 0
        self.mean, self.std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (mean, std))

    def __call__(self, image: Image.Image) -> np.ndarray:
        planes = np.asarray(self._resize_and_crop(image)).transpose(2, 0, 1).astype(np.float32, order="C")
        return (planes / 255 - self.mean) / self.std

    def compute_crop_box(self, image_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Return the region of the image that the result covers: left, top, right and bottom."""
        width, height = self._compute_resized_size(image_size)
        left, top = self._compute_corner((width, height))
        right, bottom = left + self.crop_size[0], top + self.crop_size[1]
        image_width, image_height = image_size
        return (
            left * image_width / width,
            top * image_height / height,
            right * image_width / width,
            bottom * image_height / height,
        )

    def _resize_and_crop(self, image: Image.Image) -> Image.Image:
        resized_size = self._compute_resized_size(image.size)
        is_inside = all(resized >= cropped for resized, cropped in zip(resized_size, self.crop_size, strict=True))
        if is_inside and image.width * image.height >= _LARGE_IMAGE_PIXELS and self._scales_short_side():
            # Resize only the cropped region. A few pixel values then round differently.
            return image.resize(self.crop_size, self.resampling, self.compute_crop_box(image.size))
        left, top = self._compute_corner(resized_size)
        cropped = Image.new("RGB", self.crop_size, self.fill)
        cropped.paste(image.resize(resized_size, self.resampling), (-left, -top))
        return cropped

    def _scales_short_side(self) -> bool:
        return self.crop_mode not in ("squash", "border") and self.target_size[0] == self.target_size[1]

    def _compute_resized_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        (width, height), (target_width, target_height) = image_size, self.target_size
        if self.crop_mode == "squash":
            return target_width, target_height
        if self._scales_short_side():
            return target_width * width // min(image_size), target_height * height // min(image_size)
        ratio = (max if self.crop_mode == "border" else min)(width / target_width, height / target_height)
        return max(1, round(width / ratio)), max(1, round(height / ratio))

    def _compute_corner(self, resized_size: tuple[int, int]) -> tuple[int, int]:
        """The crop's position in the resized image. It is negative along an axis that is padded."""
        margins = (resized - cropped for resized, cropped in zip(resized_size, self.crop_size, strict=True))
        left, top = (round(margin / 2) if margin >= 0 else -(-margin // 2) for margin in margins)
        return left, top
