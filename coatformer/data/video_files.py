"""Which files are videos. Unlike `video.py`, this needs no PyAV."""

import struct
from pathlib import Path

from PIL import Image

VIDEO_SUFFIXES = {
    *(".3g2", ".3gp", ".asf", ".avi", ".dv", ".f4v", ".flv", ".h264", ".h265", ".hevc", ".m2t", ".m2ts", ".m4v"),
    *(".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
    ".y4m",
}
_ANIMATION_SUFFIXES = {".apng", ".avif", ".gif", ".png", ".webp"}
PILLOW_ERRORS = (OSError, ValueError, EOFError, SyntaxError, IndexError, struct.error, Image.DecompressionBombError)


def is_video(path: Path) -> bool:
    """Whether `path` has a video's suffix, or is an animated image."""
    if path.suffix.lower() not in _ANIMATION_SUFFIXES or not path.is_file():
        return path.suffix.lower() in VIDEO_SUFFIXES
    try:
        with Image.open(path) as image:
            return image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)
    except PILLOW_ERRORS:  # the image reader reports the cause
        return False
