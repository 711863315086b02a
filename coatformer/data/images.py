"""Image decoding for training, evaluation and prediction: EXIF orientation, bit depth, color profile and alpha."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from ..errors import UnreadableImageError, UsageError
from .color_profiles import convert_to_srgb
from .description import Pixels

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".ppm", ".tif"}
SUFFIXES |= {".tiff", ".webp"}
SUFFIXES |= {".heic", ".heif"}  # Pillow cannot read these, but they are images: report them instead of skipping them
_MAX_ASPECT_RATIO = 100
_MAX_FILE_BYTES = 2 * 10**9  # more than Pillow's largest image takes without compression
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BIGTIFF_VERSION = 43
_ORIENTATION_SOURCES = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_CHANNELS_ADVICE = "Save the one or three channels that matter, with 8 or 16 bits"


@dataclass
class DecodedImage:
    """An image file's content, with its EXIF orientation applied."""

    image: Image.Image
    """In the mode that it was stored in."""
    orientation: int = 1
    high_depth_color: np.ndarray | None = None
    """RGB of 16 bits, of which `image` has only the upper 8."""
    unsupported_content: str = ""
    """A message about the pages or channels of the file that `image` lacks."""
    content: bytes = b""
    """The file's bytes."""
    bit_depth: int = 0
    """Of each channel in a PNG or TIFF file, and otherwise 0."""

    def get_high_depth_values(self) -> np.ndarray | None:
        """Return the gray or RGB values, if they have more than 8 bits."""
        if self.high_depth_color is not None:
            return self.high_depth_color
        return np.asarray(self.image) if self.image.mode.startswith("I") or self.image.mode == "F" else None


def read_image(path: Path | str, pixels: Pixels | None = None) -> Image.Image:
    """Read a file as 8-bit sRGB, with its EXIF orientation applied."""
    decoded = decode_image(path, high_depth_color=bool(pixels and pixels.high is not None))
    if decoded.unsupported_content:
        warnings.warn(f"{path}: {decoded.unsupported_content}", stacklevel=2)
    with translate_image_errors(path):
        return to_rgb(decoded, pixels or Pixels())


def as_image(image: Image.Image | np.ndarray | Path | str, pixels: Pixels | None = None) -> Image.Image:
    """Convert a path, a PIL image, or an array of gray, RGB or RGBA pixels as `read_image` does."""
    if isinstance(image, Path | str):
        return read_image(image, pixels)
    if not isinstance(image, Image.Image | np.ndarray):
        raise UsageError(f"an image is a path, a PIL image or a NumPy array, not a {type(image).__name__}")
    pixels = pixels or Pixels()
    try:
        if isinstance(image, np.ndarray):
            return to_rgb(_from_array(image, pixels), pixels)
        if pixels.high is not None and (path := _get_unmodified_path(image)):
            return read_image(path, pixels)  # Pillow has dropped the low byte of 16-bit colors
        return to_rgb(DecodedImage(_apply_exif_orientation(image)), pixels)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot use the image: {error}") from error


def decode_image(path: Path | str, high_depth_color: bool = False, content: bytes | None = None) -> DecodedImage:
    """If `content` is given, it is decoded instead of the file, and `path` is only its name in messages."""
    with translate_image_errors(path):
        if content is None:
            if (size := Path(path).stat().st_size) > _MAX_FILE_BYTES:
                raise ValueError(f"it has {size / 1e9:.1f} GB, and the limit for an image is {_MAX_FILE_BYTES / 1e9:g}")
            content = Path(path).read_bytes()
        channels, bit_depth = _read_channels_and_bit_depth(content)
        image = _open_image(content, channels, bit_depth)
        unsupported_content = (
            f"it has {channels} channels, and only three can be used. {_CHANNELS_ADVICE}" if channels > 4 else ""
        )
        if (pages := _count_pages(image)) > 1:
            unsupported_content = (
                f"it has {pages} pages, and only the first can be used. Save each page as a file of its own"
            )
        decoded = DecodedImage(image, _get_orientation(image), unsupported_content=unsupported_content, content=content)
        decoded.image, decoded.bit_depth = _apply_exif_orientation(image), bit_depth
        if high_depth_color and bit_depth == 16 and image.mode in ("RGB", "RGBA"):
            decoded.high_depth_color = _decode_high_depth_color(content, decoded)
        return decoded


def to_rgb(decoded: DecodedImage, pixels: Pixels) -> Image.Image:
    image = convert_to_srgb(to_8_bits(decoded, pixels))
    check_aspect_ratio(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if pixels.alpha != "drop":
            image = Image.alpha_composite(Image.new("RGBA", image.size, pixels.alpha), image)
    is_from_file = bool(decoded.content)  # a caller's image is copied
    return image if image.mode == "RGB" and is_from_file else image.convert("RGB")


def to_8_bits(decoded: DecodedImage, pixels: Pixels) -> Image.Image:
    if (values := decoded.get_high_depth_values()) is None:
        return decoded.image
    image = Image.fromarray(_scale_to_uint8(values, pixels))
    if decoded.image.mode == "RGBA":
        image.putalpha(decoded.image.getchannel("A"))
    return image


def check_aspect_ratio(image: Image.Image) -> None:
    if not min(image.size) or max(image.size) > _MAX_ASPECT_RATIO * min(image.size):  # resizing would leave no pixels
        raise ValueError(f"at {image.width}×{image.height} it is more than {_MAX_ASPECT_RATIO} times as long as wide")


@contextmanager
def translate_image_errors(path: Path | str) -> Iterator[None]:
    """Convert Pillow's exceptions for a damaged file to an `UnreadableImageError` that names `path`."""
    try:
        yield
    except UnidentifiedImageError as error:
        is_empty = Path(path).is_file() and not Path(path).stat().st_size
        reason = "the file is empty" if is_empty else "not in an image format that Pillow reads"
        raise UnreadableImageError(path, reason) from error
    except (OSError, SyntaxError, TypeError, ValueError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise UnreadableImageError(path, f"cannot be read ({getattr(error, 'strerror', None) or error})") from error


def _scale_to_uint8(values: np.ndarray, pixels: Pixels) -> np.ndarray:
    floats = np.nan_to_num(values.astype(np.float32))
    if pixels.high is not None:
        fractions = (floats.clip(pixels.low, pixels.high) - pixels.low) / (pixels.high - pixels.low)
    else:
        fractions = floats / (1 if values.dtype.kind == "f" else 65535)
        if fractions.min() < 0 or fractions.max() > 1:
            raise ValueError("its pixels lie outside 0 to 65535, or 0 to 1 for floats: save it with 8 or 16 bits")
    return (fractions * 255).round().astype(np.uint8)


def _from_array(array: np.ndarray, pixels: Pixels) -> DecodedImage:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"an array's shape is (height, width) or (height, width, 3 or 4), and this has {array.shape}")
    if array.dtype == np.uint8:
        return DecodedImage(Image.fromarray(array))
    # np.array([[[255, 0, 0]]]) is int64, and would be black on a 16-bit scale.
    has_scale = array.dtype.kind == "f" or array.dtype == np.uint16 or pixels.high is not None
    if array.dtype.kind not in "uif" or not has_scale:
        raise ValueError(f"an array holds uint8, uint16 or floats from 0 to 1, and this one holds {array.dtype}")
    if array.shape[2:] != (4,):
        return DecodedImage(Image.fromarray(_scale_to_uint8(array, pixels)))
    alpha = _scale_to_uint8(array[..., 3], pixels if array.dtype.kind == "f" else Pixels(high=65535))
    return DecodedImage(Image.fromarray(np.dstack([_scale_to_uint8(array[..., :3], pixels), alpha])))


def _get_unmodified_path(image: Image.Image) -> str | None:
    """Return the path of a color PNG or TIFF image whose pixels are still those of its file."""
    path = getattr(image, "filename", "")
    if image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and path and Path(path).is_file():
        with Image.open(path) as original:
            return path if original.tobytes() == image.tobytes() else None
    return None


def _get_orientation(image: Image.Image) -> int:
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in _TRANSPOSES else 1


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also writes the EXIF data again, which fails if any tag has the wrong type."""
    image.load()  # which transposes a TIFF, and drops its tag
    if (orientation := _get_orientation(image)) == 1:
        return image
    transposed = image.transpose(_TRANSPOSES[orientation])
    transposed.info = {key: value for key, value in image.info.items() if key not in _ORIENTATION_SOURCES}
    transposed.format = image.format
    return transposed


def _read_channels_and_bit_depth(content: bytes) -> tuple[int, int]:
    """Read these from a TIFF or PNG header, since Pillow's modes hide them. An unknown value is 0."""
    if content.startswith(b"\x89PNG") and len(content) > 24:
        return 0, content[24]
    if content.startswith(tuple(TiffImagePlugin.PREFIXES)):
        with suppress(struct.error, OverflowError):  # `Image.open` decides whether the file is readable
            tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if _BIGTIFF_VERSION in content[2:4] else 8])
            file = io.BytesIO(content)
            file.seek(tags.next)
            tags.load(file)
            return tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 0), tags.get(TiffImagePlugin.BITSPERSAMPLE, (0,))[0]
    return 0, 0


def _open_image(content: bytes, channels: int, bit_depth: int) -> Image.Image:
    try:
        if channels > TiffImagePlugin.MAX_SAMPLESPERPIXEL:  # Pillow would log an error of its own
            raise UnidentifiedImageError
        return Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        if channels > 1:
            raise ValueError(f"it has {channels} channels of {bit_depth} bits. {_CHANNELS_ADVICE}") from None
        raise


def _count_pages(image: Image.Image) -> int:
    """A TIFF's smaller pages are previews of the first."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or not image.is_animated:
        return 1
    width, height = image.size
    pages = sum(page.width >= width or page.height >= height for page in ImageSequence.Iterator(image))
    image.seek(0)
    return pages


def _decode_high_depth_color(content: bytes, decoded: DecodedImage) -> np.ndarray:
    import cv2  # slow to import, and few data sets need it

    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is not None and values.ndim == 3:
        channels = [Image.fromarray(np.ascontiguousarray(values[..., channel])) for channel in (2, 1, 0)]
        if decoded.orientation > 1 and decoded.image.format != "TIFF":  # OpenCV, like Pillow, transposes a TIFF itself
            channels = [channel.transpose(_TRANSPOSES[decoded.orientation]) for channel in channels]
        values = np.dstack([np.asarray(channel, np.uint16) for channel in channels])
        if np.array_equal(values >> 8, np.asarray(decoded.image)[..., :3]):
            return values
    raise ValueError("its 16-bit colors have an unsupported layout. Save it as a PNG")
