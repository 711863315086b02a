"""Images are read as a viewer shows them."""

import struct
from pathlib import Path

import numpy as np
import pytest
from data_sets import write_noise_image
from PIL import Image, ImageCms
from timm.data import create_transform

from coatformer.data.images import as_image, read_image
from coatformer.errors import UnreadableImageError
from coatformer.openmmlab.datasets import LoadUprightImage, TimmTransform

UPRIGHT = np.arange(6 * 4 * 3, dtype=np.uint8).reshape(6, 4, 3)
# How the EXIF standard stores the upright image under each orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save(f"a.{suffix}", exif=exif, lossless=True)
    assert np.array_equal(read_image(f"a.{suffix}"), UPRIGHT)
    assert np.array_equal(LoadUprightImage()({"img_path": f"a.{suffix}"})["img"], UPRIGHT[..., ::-1])


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (2, 2), 90), "a.png", (90, 90, 90)),
        (Image.new("I;16", (2, 2), 90 * 257), "a.png", (90, 90, 90)),
        (Image.new("I;16B", (2, 2), 90 * 257), "a.tif", (90, 90, 90)),
        (Image.new("F", (2, 2), 0.2), "a.tif", (51, 51, 51)),
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 128)), "a.png", (127, 127, 127)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "a.tif", (255, 0, 0)),
        (Image.new("RGB", (2, 2), (51, 102, 153)).convert("P"), "a.gif", (51, 102, 153)),
    ],
)
def test_every_mode_converts_to_rgb(image, name, expected):
    image.save(name)
    assert read_image(name).getpixel((0, 0)) == expected


def test_public_files_of_every_mode_and_orientation(shared):
    for path in (shared / "odd-images" / "modes").iterdir():
        assert read_image(path).mode == "RGB"
        assert np.asarray(read_image(path)).min() < 250, path
    first, *others = (
        np.asarray(read_image(path), float) for path in sorted((shared / "odd-images" / "exif").iterdir())
    )
    assert all(np.abs(first - other).mean() < 6 for other in others)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif", "avif"])
def test_truncated_file_is_an_error(suffix):
    path = write_noise_image(f"a.{suffix}", (200, 200))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableImageError, match=path.name):
        read_image(path)


@pytest.mark.parametrize("size", [(1601, 907), (1000, 1333), (1100, 1100)])
def test_large_image_transform_matches_timm(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)).resize(size)
    settings = dict(input_size=96, crop_pct=0.9, interpolation="bicubic", mean=(0, 0, 0), std=(1, 1, 1))
    levels = 255 * (TimmTransform(**settings)({"image": image})["inputs"] - create_transform(**settings)(image)).abs()
    assert levels.max() < 1.01 and levels.mean() < 0.01


def build_swapped_profile():
    """Return sRGB with its red and green primaries exchanged, under which stored red is displayed as green."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"_XYZ").replace(b"gXYZ", b"rXYZ").replace(b"_XYZ", b"gXYZ")


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "png"), ("RGBA", "png"), ("P", "png"), ("RGB", "jpg"), ("RGB", "tif")]
)
def test_icc_profile_is_converted_to_srgb_once(mode, suffix):
    Image.new("RGB", (8, 8), (204, 51, 102)).convert(mode).save(f"a.{suffix}", icc_profile=build_swapped_profile())
    for image in (read_image(f"a.{suffix}"), as_image(Image.open(f"a.{suffix}")), as_image(read_image(f"a.{suffix}"))):
        assert np.abs(np.asarray(image, int) - (51, 204, 102)).max() <= 3


@pytest.mark.parametrize("profile", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"x"], ids=len)
def test_srgb_and_invalid_profiles_leave_the_pixels_unchanged(profile):
    Image.fromarray(UPRIGHT).save("a.png", icc_profile=profile)
    assert np.array_equal(read_image("a.png"), UPRIGHT)


@pytest.mark.parametrize(("byte_order", "magic"), [("<", b"II"), (">", b"MM")])
def test_bigtiff_is_read_whenever_pillow_reads_it(byte_order, magic):
    tags = {256: 4, 257: 6, 258: 8, 259: 1, 262: 2, 273: 16, 277: 3, 278: 6, 279: UPRIGHT.nbytes}
    entries = b"".join(struct.pack(f"{byte_order}HHQH6x", tag, 3, 1, value) for tag, value in tags.items())
    header = magic + struct.pack(f"{byte_order}HHHQ", 43, 8, 0, 16 + UPRIGHT.nbytes)
    Path("a.tif").write_bytes(
        header + UPRIGHT.tobytes() + struct.pack(f"{byte_order}Q", len(tags)) + entries + bytes(8)
    )
    try:
        Image.open("a.tif").close()
    except OSError:
        pytest.skip("this version of Pillow does not read BigTIFF in this byte order")
    assert np.array_equal(read_image("a.tif"), UPRIGHT)
