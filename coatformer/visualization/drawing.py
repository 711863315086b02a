"""Labels and predictions, drawn on their images."""

import colorsys
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..data.description import DataSet, Labels, Pixels, Sample
from ..data.images import read_image
from ..data.masks import IGNORE_INDEX, read_mask
from ..data.run_lengths import decode_region
from .fonts import find_font

_LONG_SIDE_RANGE = (448, 1600)  # visualizations are resized into this range, so that text is legible
_MAX_TEXT_LENGTH = 48
_OPACITY = 0.45

Color = tuple[int, int, int]


def get_class_color(class_index: int) -> Color:
    """Steps of the golden angle keep consecutive classes far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb(
        (0.6 + class_index * 0.381966) % 1, (0.75, 0.5, 0.9)[class_index % 3], (1, 0.8)[class_index // 8 % 2]
    )
    return round(255 * red), round(255 * green), round(255 * blue)


@functools.cache
def _build_palette() -> bytes:
    colors = np.array([(*get_class_color(class_index), round(255 * _OPACITY)) for class_index in range(256)], np.uint8)
    colors[IGNORE_INDEX] = 0
    return colors.tobytes()


def draw_caption(image: Image.Image, class_index: int, text: str) -> Image.Image:
    canvas = _create_canvas(image)
    _draw_label(canvas, (0, 0), text, get_class_color(class_index), font_scale=1.6)
    return canvas


def draw_objects(image: Image.Image, objects: Sequence[tuple[int, str, dict[str, Any]]]) -> Image.Image:
    """Each object is its class index, its text, and a COCO `bbox` with or without a `segmentation`.

    Where texts would overlap, the earlier object's is shown.
    """
    canvas = _create_canvas(image)
    for class_index, _, annotation in sorted(
        objects, key=lambda entry: -math.prod(entry[2]["bbox"][2:])
    ):  # small ones on top
        if "segmentation" in annotation:
            _overlay_mask(canvas, annotation["segmentation"], image.size, get_class_color(class_index))
    scale_factor = canvas.width / image.width
    occupied_boxes: list[tuple[float, ...]] = []
    for class_index, _, annotation in objects:
        x, y, width, height = (value * scale_factor for value in annotation["bbox"])
        ImageDraw.Draw(canvas).rectangle((x, y, x + width, y + height), outline=get_class_color(class_index), width=2)
    font_scale = min(
        1, max(11 * 36 / max(canvas.size), math.sqrt(12 / max(1, len(objects))))
    )  # smaller for many objects
    for class_index, text, annotation in objects:
        _draw_label(
            canvas,
            (annotation["bbox"][0] * scale_factor, annotation["bbox"][1] * scale_factor),
            text,
            get_class_color(class_index),
            font_scale,
            occupied_boxes,
        )
    return canvas


def draw_mask(image: Image.Image, classes: np.ndarray, names: list[str]) -> Image.Image:
    """Overlay a map of class indices, with each class's name near the median of its pixels."""
    canvas = _create_canvas(image)
    classes = np.asarray(Image.fromarray(classes).resize(canvas.size, Image.Resampling.NEAREST))
    layer = Image.fromarray(classes).convert("P")
    layer.putpalette(_build_palette(), "RGBA")
    layer = layer.convert("RGBA")
    canvas.paste(layer, mask=layer)
    occupied_boxes: list[tuple[float, ...]] = []
    for class_index, area in enumerate(Image.fromarray(classes).histogram()):
        if not area or class_index == IGNORE_INDEX:
            continue
        step = 1 + math.isqrt(area // 500)  # subsample to about 500 points, which may miss a thin region
        points = np.argwhere(classes[::step, ::step] == class_index) * step
        points = points if len(points) else np.argwhere(classes == class_index)
        y, x = points[np.abs(points - np.median(points, 0)).sum(1).argmin()]
        _draw_label(canvas, (x, y), names[class_index], get_class_color(class_index), occupied_boxes=occupied_boxes)
    return canvas


def draw_sample(sample: Sample, labels: Labels, pixels: Pixels) -> Image.Image:
    """Draw a sample's labels, as training reads them, on its image."""
    image = read_image(sample.path, pixels)
    if sample.mask:
        return draw_mask(image, read_mask(sample.mask, labels, sample.mask_values), labels.names)
    class_indices = [labels.names.index(name) if name in labels.names else len(labels.names) for name in sample.classes]
    if labels.values is None:
        return draw_caption(image, class_indices[0], sample.classes[0])
    return draw_objects(image, list(zip(class_indices, sample.classes, sample.objects, strict=False)))


def draw_contact_sheet(data: DataSet, columns: int = 4, rows: int = 4, tile_size: int = 400) -> Image.Image | None:
    """Draw a grid of evenly spaced labeled samples. Return None if no sample has labels."""
    samples = [sample for sample in data.train + data.val if sample.classes]
    if not samples:
        return None
    sample_indices = np.unique(np.linspace(0, len(samples) - 1, columns * rows).round().astype(int))
    sheet = Image.new(
        "RGB", (min(columns, len(sample_indices)) * tile_size, -(-len(sample_indices) // columns) * tile_size), "white"
    )
    for tile_index, i in enumerate(sample_indices):
        canvas = ImageOps.pad(
            draw_sample(samples[i], data.labels, data.pixels), (tile_size - 8, tile_size - 8), color="white"
        )
        sheet.paste(canvas, (tile_index % columns * tile_size + 4, tile_index // columns * tile_size + 4))
    return sheet


def truncate_text_and_find_font(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return `text` on one line of limited length, and a font that has its characters."""
    text = " ".join(text.split())
    text = text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 8]}…{text[-7:]}"
    return text, find_font(frozenset(char for char in text if not char.isascii()), size)


def _create_canvas(image: Image.Image) -> Image.Image:
    if (factor := math.ceil(max(image.size) / _LONG_SIDE_RANGE[1])) > 1:
        return image.reduce(factor)  # many times faster than resizing
    scale_factor = max(1, _LONG_SIDE_RANGE[0] / max(image.size))
    return image.resize([max(1, round(side * scale_factor)) for side in image.size], Image.Resampling.BILINEAR)


def _overlay_mask(canvas: Image.Image, segmentation: Any, image_size: tuple[int, int], color: Color) -> None:
    """Only the mask's box is resized and blended."""
    if not isinstance(segmentation, dict):
        from ..data.objects import encode_rle  # only a data set's polygons need pycocotools

        segmentation = encode_rle(segmentation, *image_size)
    region, (x, y) = decode_region(segmentation)
    scale_factor = canvas.width / segmentation["size"][1]
    left, top, right, bottom = (round(side * scale_factor) for side in (x, y, x + region.shape[1], y + region.shape[0]))
    if right > left and bottom > top:
        alpha = Image.fromarray(region * np.uint8(round(255 * _OPACITY)))
        canvas.paste(color, (left, top), alpha.resize((right - left, bottom - top), Image.Resampling.BILINEAR))


def _draw_label(
    canvas: Image.Image,
    corner: tuple[float, float],
    text: str,
    color: Color,
    font_scale: float = 1,
    occupied_boxes: list[tuple[float, ...]] | None = None,
) -> None:
    """Write `text` near `corner`, inside `canvas`, unless it would overlap one of `occupied_boxes`."""
    text, font = truncate_text_and_find_font(text, round(font_scale * max(canvas.size) / 36))
    width, height = font.getlength(text) + 6, font.size * 1.3
    x, y = max(0, min(corner[0], canvas.width - width)), max(0, min(corner[1] - height, canvas.height - height))
    if occupied_boxes is not None:
        if any(
            x < right and left < x + width and y < bottom and top < y + height
            for left, top, right, bottom in occupied_boxes
        ):
            return
        occupied_boxes.append((x, y, x + width, y + height))
    text_color = "black" if np.dot(color, (0.3, 0.59, 0.11)) > 120 else "white"
    draw = ImageDraw.Draw(canvas)
    draw.rectangle((x, y, x + width, y + height), fill=color)
    draw.text((x + 3, y + height / 2), text, fill=text_color, font=font, anchor="lm")
