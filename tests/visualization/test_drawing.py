"""Overlays are aligned with their objects at any image size."""

import numpy as np
import pytest
from PIL import Image

from coatformer.visualization.drawing import draw_mask, draw_objects, get_class_color


@pytest.mark.parametrize("side", [40, 2000])
def test_overlay_covers_only_the_labeled_pixels(side):
    image, half = Image.new("RGB", (side, side)), side // 2
    square = dict(bbox=[half, half, half, half], segmentation=[[half, half, side, half, side, side, half, side]])
    classes = np.full((side, side), 255, np.uint8)
    classes[half:, half:] = 1
    for visualization in (draw_objects(image, [(1, "b", square)]), draw_mask(image, classes, ["a", "b"])):
        near, far = visualization.width // 10, visualization.width * 9 // 10
        assert visualization.getpixel((far, far)) == pytest.approx(0.45 * np.array(get_class_color(1)), abs=1.5)
        assert visualization.getpixel((near, far)) == visualization.getpixel((far, near)) == (0, 0, 0)
