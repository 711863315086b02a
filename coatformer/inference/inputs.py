"""The input files of `predict` and `explain`, and the names of their outputs."""

import hashlib
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.description import Pixels
from ..data.images import DecodedImage, decode_image, to_rgb, translate_image_errors
from ..data.listing import filter_images, list_files
from ..data.pixels import compute_pixel_statistics
from ..data.video_files import VIDEO_SUFFIXES
from ..errors import UnreadableImageError, UsageError, format_list

logger = logging.getLogger(__name__)

InputPaths = str | Path | Iterable[str | Path]

_MAX_NAME_BYTES = 230  # of the usual 255, which leaves room for suffixes
_MAX_12_BIT_VALUE = 2**12 - 1


def find_input_files(inputs: InputPaths) -> list[Path]:
    """Return each named file, and each image below a named directory, once."""
    paths = [Path(inputs)] if isinstance(inputs, str | Path) else list(map(Path, inputs))
    files: dict[str, Path] = {}
    for path in paths:
        if not os.path.lexists(path):
            raise UsageError(f"{path} does not exist")
        listed = list_files(path) if path.is_dir() else []
        if videos := [file for file in listed if file.suffix.lower() in VIDEO_SUFFIXES]:
            logger.warning(
                "Videos in a directory are skipped. Name them to `predict` one by one: %s.", format_list(videos)
            )
        for file in filter_images(listed) if path.is_dir() else [path]:
            files.setdefault(os.path.abspath(file), file)
    if not files:
        raise UsageError(f"there are no images in {format_list(paths)}")
    return list(files.values())


def read_input_image(path: str | Path, pixels: Pixels, content: bytes | None = None) -> Image.Image:
    """If `content` is given, it is decoded instead of the file."""
    return convert_input_image(decode_input_image(path, pixels, content), path, pixels)


def decode_input_image(path: str | Path, pixels: Pixels, content: bytes | None = None) -> DecodedImage:
    """The low bytes of 16-bit colors need OpenCV. They are decoded only for a stored range, or if they may be all."""
    decoded = decode_image(path, pixels.high is not None, content)
    if pixels.high is None and decoded.bit_depth == 16 and decoded.image.mode in ("RGB", "RGBA"):
        upper_bytes = np.asarray(decoded.image)[..., :3]
        if ((upper_bytes > _MAX_12_BIT_VALUE >> 8) & (upper_bytes < 255)).mean() < 0.01:  # outliers do not count
            return decode_image(path, True, decoded.content)
    return decoded


def convert_input_image(decoded: DecodedImage, path: str | Path, pixels: Pixels) -> Image.Image:
    """Like `to_rgb`, but raises UnreadableImageError if the model would not see the file's content."""
    if decoded.unsupported_content:
        raise UnreadableImageError(path, decoded.unsupported_content)
    with translate_image_errors(path):
        if pixels.high is None and decoded.get_high_depth_values() is not None:
            statistics = compute_pixel_statistics(decoded)
            if not statistics["float"] and 0 < statistics["high"] <= _MAX_12_BIT_VALUE:
                raise UnreadableImageError(
                    path,
                    f"it stores values up to {statistics['high']:g} in 16 bits. It would be nearly black, as the model "
                    "was trained on full-range images. Scale it to 0 to 255, or to 0 to 65535",
                )
            decoded = replace(decoded, high_depth_color=None)  # as `read_image` decodes it in training
        return to_rgb(decoded, pixels)


def assign_output_names(files: list[Path]) -> dict[Path, str]:
    """Name each file by its path below the common directory. The suffix stays, so `1.jpg` and `1.png` differ."""
    common_directory = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in files])
    names = {}
    for path in files:
        name = Path(os.path.relpath(path, common_directory))
        if len(encoded := os.fsencode(name.name)) > _MAX_NAME_BYTES:
            name = name.with_name(f"{name.name[:50]}-{hashlib.sha256(encoded).hexdigest()[:16]}")
        names[path] = name.as_posix()
    return names
