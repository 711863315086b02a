"""The NumPy kernels, against those of OpenCV and PyTorch."""

import cv2
import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F

from coatformer.runtime.arrays import ArrayBackend

SIDES = st.integers(1, 150)
SHAPES = st.tuples(SIDES, SIDES)


def create_pixels(shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


@given(SHAPES, SHAPES)
@example((64, 96), (48, 32))
@example((480, 640), (427, 320))
@example((211, 301), (533, 374))
def test_bilinear_resize_equals_opencv_in_every_bit(shape, size):
    pixels = create_pixels(shape)
    np.testing.assert_array_equal(ArrayBackend().resize_pixels(pixels, size, "bilinear"), cv2.resize(pixels, size))


@given(st.tuples(st.integers(60, 200), st.integers(60, 200)), st.floats(0.2, 2))
@example((64, 96), 1 / 2)
@example((64, 96), 1 / 4)
@example((63, 96), 1 / 3)
def test_area_resize_equals_opencv_except_at_ties(shape, factor):
    pixels, size = create_pixels(shape), (round(shape[1] * factor), round(shape[0] * factor))
    expected = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    difference = ArrayBackend().resize_pixels(pixels, size, "area").astype(int) - expected
    unrounded = cv2.resize(pixels.astype(np.float32), size, interpolation=cv2.INTER_AREA)
    assert (np.abs(unrounded % 1 - 0.5)[difference != 0] < 0.01).all() and np.abs(difference).max() <= 1
    assert (difference != 0).mean() < 0.01


@given(SHAPES, SHAPES, st.booleans())
def test_plane_resizing_equals_pytorch(shape, new_shape, align_corners):
    planes, backend = torch.rand(1, 2, *shape), ArrayBackend()
    expected = F.interpolate(planes, new_shape, mode="bilinear", align_corners=align_corners)[0]
    np.testing.assert_allclose(
        backend.resize_bilinear(planes[0].numpy(), new_shape, align_corners), expected, atol=1e-4
    )
    classes = (255 * planes[:, :1]).byte()
    expected = F.interpolate(classes, new_shape, mode="nearest-exact")[0, 0]
    np.testing.assert_array_equal(backend.resize_nearest(classes[0, 0].numpy(), new_shape), expected)
