"""Images with a high bit depth, transparency or extra channels keep their content, or are reported."""

import json
import struct
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
import pytest
from data_sets import write_class_directories, write_noise_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coatformer.data.description import Pixels
from coatformer.data.images import as_image, read_image
from coatformer.data.loading import read_data_set, read_evaluation_set
from coatformer.errors import UsageError

RAMP = np.arange(256).reshape(8, 32)
SHAPE = np.pad(np.full((4, 16), 255, np.uint8), ((2, 2), (8, 8)))


def save_array(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if array.ndim == 3 and array.dtype == np.uint16:
        cv2.imwrite(str(path), array[..., [2, 1, 0, 3][: array.shape[2]]])
    else:
        Image.fromarray(array).save(path)


def write_and_read(*arrays, suffix="png"):
    """Six images, shifted copies of `arrays` in turn. The first, a/0, is not shifted."""
    for i in range(6):
        save_array(f"d/{'ab'[i // 3]}/{i}.{suffix}", np.roll(arrays[i % len(arrays)], i, 1))
    return read_data_set("d")


def write_tiff(path, array, extra=()):
    """An uncompressed TIFF of any number of channels, which none of the dependencies can write."""
    height, width, bands = array.shape
    tags = {256: width, 257: height, 258: 8 * array.itemsize, 259: 1, 262: 2, 273: 8, 277: bands, 278: height}
    tags |= {279: array.nbytes, **dict(extra)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in sorted(tags.items()))
    header = b"II*\0" + struct.pack("<I", 8 + array.nbytes)
    Path(path).write_bytes(header + array.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize(
    ("values", "dtype", "suffix"),
    [
        (RAMP, np.uint16, "png"),
        (RAMP, np.int32, "tif"),
        (RAMP, np.float32, "tif"),
        (RAMP * 4095 / 255, np.uint16, "png"),
        (RAMP * 1023 / 255, np.uint16, "tif"),
        (RAMP * 257, np.uint16, "png"),
        (RAMP / 255, np.float32, "tif"),
        (RAMP / 25500, np.float32, "tif"),
        (RAMP * 8 + 29000, np.uint16, "png"),
        (RAMP * 8 - 1000, np.int32, "tif"),
    ],
)
def test_value_range_of_high_bit_depth_images(values, dtype, suffix):
    data = write_and_read(values.astype(dtype), suffix=suffix)
    stored = Pixels(**json.loads(json.dumps(asdict(data.pixels))))
    assert not data.problems
    assert np.array_equal(read_image(f"d/a/0.{suffix}", stored), np.dstack([RAMP] * 3))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_color_keeps_its_low_byte(suffix):
    colors = np.dstack([RAMP, 255 - RAMP, RAMP // 2])
    deep = (colors * 4095 / 255).astype(np.uint16)
    pixels, path = write_and_read(deep, suffix=suffix).pixels, f"d/a/0.{suffix}"
    for image in (path, Image.open(path), deep):
        assert np.array_equal(as_image(image, pixels), colors)
    assert np.array_equal(read_image(path), deep >> 8)  # as models without a range have always seen it


@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, -1)])
def test_16_bit_color_applies_exif_orientation(orientation, rotation_count):
    colors = np.dstack([RAMP, 255 - RAMP, RAMP // 2])
    write_tiff("a.tif", np.rot90(colors * 16, rotation_count).astype("<u2"), {274: orientation})
    assert np.array_equal(read_image("a.tif", Pixels(high=255 * 16)), colors)


def test_value_range_ignores_hot_pixels():
    bright = (RAMP * 16).astype(np.uint16)
    bright[0, 0] = 65535
    data = write_and_read(bright // 16 * 4 % 1024, bright)
    assert data.pixels == Pixels(0, 4095)
    assert np.asarray(read_image("d/a/0.png", data.pixels)).max() == 64


@pytest.mark.parametrize(("no_data", "high"), [(-9999, 1), (-9999, 4095), (-999.9, 1), (-32767, 255)])
def test_value_range_ignores_the_no_data_value(no_data, high):
    arrays = [np.random.default_rng(i).uniform(0, high, (16, 16)).astype(np.float32) for i in range(8)]
    arrays[0][:3], arrays[1][:] = no_data, no_data
    data = write_and_read(*arrays, suffix="tif")
    assert (data.pixels.low, data.pixels.high, data.problems) == (0, high, [])


def test_full_range_images_use_the_default_conversion():
    assert (
        write_and_read((RAMP * 257).astype(np.uint16)).pixels
        == read_data_set(write_class_directories("e")).pixels
        == Pixels()
    )


def test_evaluation_and_resume_keep_the_given_range():
    data = write_and_read((RAMP * 4).astype(np.uint16))
    given = Pixels(0, 4095)
    assert read_evaluation_set("d", "classification", data.labels, None, given).pixels == given
    assert read_data_set("d", pixels=given).pixels == given
    with pytest.raises(UsageError, match=r"6 of 6 images are blank.*training images"):
        read_evaluation_set("d", "classification", data.labels, None, Pixels(20000, 30000))


def test_incompatible_ranges_are_rejected():
    data = write_and_read(RAMP.astype(np.uint16), (RAMP * 257).astype(np.uint16))
    assert "3 of 6 images are blank" in data.problems[0]


@pytest.mark.parametrize(("colors", "alpha"), [([0], "white"), ([255], "black"), ([0, 255], "grey")])
def test_background_color_preserves_contrast(colors, alpha):
    data = write_and_read(*(np.dstack([np.full_like(SHAPE, color)] * 3 + [SHAPE]) for color in colors))
    assert (data.pixels.alpha, data.problems) == (alpha, [])
    assert all(np.ptp(read_image(sample.path, data.pixels)) > 120 for sample in data.train)


@pytest.mark.parametrize("fourth", [RAMP // 8 + 5, RAMP * 0])
@pytest.mark.parametrize("scale", [1, 16])
def test_non_alpha_fourth_channel_is_dropped(fourth, scale):
    bands = np.dstack([RAMP, 255 - RAMP, RAMP // 2, fourth])
    data = write_and_read((bands * scale).astype(np.uint8 if scale == 1 else np.uint16))
    assert np.abs(np.asarray(read_image("d/a/0.png", data.pixels)) - bands[..., :3]).max() <= (scale > 1)
    assert any("fourth channel" in note for note in data.notes)


@pytest.mark.parametrize("blank", [SHAPE * 0, SHAPE // 255, np.zeros((8, 8, 4), np.uint8), np.ones((8, 8), np.uint16)])
def test_blank_data_set_is_rejected(blank):
    assert "all 6 images are blank" in write_and_read(blank).problems[0]


def test_images_of_different_uniform_colors_are_accepted():
    assert not write_and_read(*(np.full((8, 8), 40 * i, np.uint8) for i in range(6))).problems


def test_extra_pages_and_channels_are_reported(caplog):
    page = Image.open(write_noise_image(write_class_directories("d") / "cat/0.png"))
    page.save("d/cat/stack.tif", save_all=True, append_images=[page, page])
    page.save("d/cat/with_preview.tif", save_all=True, append_images=[page.reduce(2)])
    write_tiff("d/cat/bands.tif", np.zeros((4, 4, 12), np.uint8))
    first, second = read_data_set("d").problems
    assert "bands.tif" in first and "12 channels" in first and "stack.tif: it has 3 pages" in second
    assert not caplog.records
    with pytest.warns(UserWarning, match="3 pages"):
        assert np.array_equal(read_image("d/cat/stack.tif"), page)


def test_invalid_exif_tag_does_not_prevent_orientation():
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    stored = np.asarray(Image.open(write_noise_image("a.jpg", exif=exif)))
    assert np.array_equal(read_image("a.jpg"), np.rot90(stored, -1))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pil_image_is_transposed_once(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_noise_image(f"a.{suffix}", exif=exif)
    with path.open("rb") as file:
        opened = Image.open(file)
        for image in (opened, opened, as_image(opened), read_image(path)):
            assert np.array_equal(as_image(image), read_image(path))


@given(st.sampled_from([(), (1,), (3,), (4,)]), st.integers(1, 9), st.integers(1, 9))
def test_array_converts_like_its_file(tmp_path_factory, bands, height, width):
    array = np.random.default_rng(height).integers(0, 256, (height, width, *bands), np.uint8)
    path = tmp_path_factory.mktemp("array") / "a.png"
    save_array(path, array[..., 0] if bands == (1,) else array)
    for same in (array, array / 255, array.astype(np.uint16) * 257):
        assert np.array_equal(as_image(same), read_image(path))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), r"has \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"has \(0, 8, 3\)"),
        (np.zeros((8, 8, 3), np.int64), "holds int64"),
        (np.full((8, 8, 3), 200.0), "0 to 1 for floats"),
        (b"bytes", "not a bytes"),
    ],
)
def test_invalid_array_is_rejected(image, message):
    with pytest.raises(UsageError, match=message):
        as_image(image)


def test_evaluation_rejects_12_bit_values_for_a_model_of_full_range_images():
    labels = write_and_read((RAMP * 16).astype(np.uint16)).labels
    with pytest.raises(UsageError, match="6 of 6 images store values up to 4095 in 16 bits"):
        read_evaluation_set("d", "classification", labels, None, Pixels())
