"""COCO's compressed RLE in NumPy, against pycocotools."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from pycocotools import mask as rle

from coatformer.data.run_lengths import decode_region, encode_mask, encode_region


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 0.0005, 0.02, 0.5, 0.999, 1]))
@example(1, 1, 1)
def test_encoding_and_decoding_equal_pycocotools(height, width, density):
    mask = np.random.default_rng(0).random((height, width)) < density
    expected = rle.encode(np.asfortranarray(mask, np.uint8))
    assert encode_mask(mask) == {"size": [height, width], "counts": expected["counts"].decode()}
    region, (left, top) = decode_region(expected)
    assert [left, top, *region.shape[::-1]] == rle.toBbox(expected).tolist()
    assert np.array_equal(region, mask[top : top + region.shape[0], left : left + region.shape[1]])


def test_small_object_in_huge_image_needs_no_full_mask():
    encoded = encode_region(np.ones((3, 2), bool), (19_000, 20_000), (25_000, 20_000))
    assert rle.toBbox(encoded).tolist() == [19_000, 20_000, 2, 3] and rle.area(encoded) == 6
    region, corner = decode_region(encoded)
    assert (region.tolist(), corner) == ([[True, True]] * 3, (19_000, 20_000))
