"""Images that stay on the device as bytes, and their augmentation there, a batch at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from ..data.images import read_image

STORED_SIZE = 224
_MAX_LOG_ASPECT_RATIO = 0.29  # 4:3
_JITTER = 0.3
_JITTER_PROBABILITY = 0.5
_GRAY_PROBABILITY = 0.04


def load_images(paths: Sequence[Path], device: torch.device, worker_count: int = 0) -> Tensor:
    """The central square of each image, as uint8 (n, 3, 224, 224). That takes 150 KB an image."""
    images = torch.empty(len(paths), 3, STORED_SIZE, STORED_SIZE, dtype=torch.uint8, device=device)
    loader = torch.utils.data.DataLoader(paths, 256, num_workers=worker_count, collate_fn=_read_batch)  # type: ignore[arg-type, var-annotated]
    for destination, batch in zip(images.split(256), loader, strict=True):
        destination.copy_(batch)
    return images


def _read_batch(paths: list[Path]) -> Tensor:
    resize = v2.Resize(STORED_SIZE, v2.InterpolationMode.BICUBIC)
    transform = v2.Compose([resize, v2.CenterCrop(STORED_SIZE), v2.PILToTensor()])
    return torch.stack([transform(read_image(path)) for path in paths])


def sample_batch(images: Tensor, batch_size: int, size: int, min_area: float, mix_probability: float) -> Tensor:
    """Random crops of random images, as RGB from 0 to 1. Nothing here waits for the device."""
    pixels = images[torch.randint(len(images), (batch_size,), device=images.device)] / 255
    return mix_images(jitter_colors(crop_randomly(pixels, size, min_area)), mix_probability)


def crop_randomly(pixels: Tensor, size: int, min_area: float) -> Tensor:
    """A box of `min_area` to 1 times each image's area, resized to `size`, and mirrored half of the time."""
    side = _sample_uniform(pixels, min_area, 1).sqrt()
    stretch = (_sample_uniform(pixels, -_MAX_LOG_ASPECT_RATIO, _MAX_LOG_ASPECT_RATIO) / 2).exp()
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    axis = _compute_pixel_centers(size, pixels.device)
    columns = _sample_uniform(pixels, -1, 1).sign() * width * axis + (1 - width) * _sample_uniform(pixels, -1, 1)
    rows = height * axis[:, None] + (1 - height) * _sample_uniform(pixels, -1, 1)
    grid = torch.stack(torch.broadcast_tensors(columns[:, 0], rows[:, 0]), -1)
    return F.grid_sample(pixels, grid, "bicubic", "border", align_corners=False)


def jitter_colors(pixels: Tensor) -> Tensor:
    is_jittered = _sample_uniform(pixels, 0, 1) < _JITTER_PROBABILITY
    saturation, contrast, brightness = (1 + is_jittered * _sample_uniform(pixels, -_JITTER, _JITTER) for _ in range(3))
    saturation = saturation * (_sample_uniform(pixels, 0, 1) > _GRAY_PROBABILITY)
    pixels = torch.lerp(pixels.mean(1, keepdim=True), pixels, saturation)
    pixels = torch.lerp(pixels.mean((1, 2, 3), keepdim=True), pixels, contrast)
    return (pixels * brightness).clamp(0, 1)


def mix_images(pixels: Tensor, probability: float) -> Tensor:
    """Mixup or CutMix, equally often, with the previous image of the batch. The teachers label the result."""
    choice, half_side = _sample_uniform(pixels, 0, 1), _sample_uniform(pixels, 0.3, 1)
    axis = _compute_pixel_centers(pixels.shape[-1], pixels.device)
    in_columns, in_rows = ((x - _sample_uniform(pixels, -1, 1)).abs() < half_side for x in (axis, axis[:, None]))
    cutmix_weight = (choice < probability / 2) & in_columns & in_rows
    mixup_weight = (choice > 1 - probability / 2) * _sample_uniform(pixels, 0, 0.5)
    return torch.lerp(pixels, pixels.roll(1, 0), cutmix_weight + mixup_weight)


def _sample_uniform(pixels: Tensor, low: float, high: float) -> Tensor:
    """One value for each image, (b, 1, 1, 1)."""
    return pixels.new_empty(len(pixels), 1, 1, 1).uniform_(low, high)


def _compute_pixel_centers(size: int, device: torch.device) -> Tensor:
    """In `grid_sample`'s coordinates, from −1 to 1."""
    return (torch.arange(size, device=device) + 0.5) * 2 / size - 1
