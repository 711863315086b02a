"""Decoding of every uncached file of a data set, so that unreadable files are reported before training."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from ..errors import UnreadableImageError
from .cache import Cache, get_stat_signature
from .description import DataSet, Sample
from .images import check_aspect_ratio, decode_image, translate_image_errors
from .masks import classify_appearance
from .pixels import PixelStatistics, check_pixel_conversion, choose_pixels, compute_pixel_statistics


def inspect_images(data: DataSet) -> None:
    """Set each sample's size and digest, remove and report the unreadable ones, and choose `data.pixels`."""
    image_statistics = inspect_samples(data, data.train + data.val)
    for split in (data.train, data.val):
        split[:] = [sample for sample in split if sample.digest]
    if not data.has_given_pixels:
        data.pixels = choose_pixels(data, image_statistics)
    check_pixel_conversion(data, image_statistics, len(data.train) + len(data.val))


def inspect_samples(data: DataSet, samples: list[Sample]) -> dict[str, PixelStatistics]:
    """Fill in `samples`, and return the statistics of their pixels by name. An unreadable one has no digest."""
    image_statistics = {}
    results = inspect_files(data.root, "images", [sample.path for sample in samples], _inspect_image)
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, str):
            data.add_problem(sample.path, result)
            continue
        size, sample.digest, sample.thumbnail_checksum, thumbnail, sample.orientation, sample.appearance = result[:-1]
        sample.size, sample.thumbnail = tuple(size), bytes.fromhex(thumbnail)
        if result[-1]:
            image_statistics[data.get_relative_name(sample.path)] = result[-1]
    return image_statistics


def _inspect_image(path: Path) -> list[Any]:
    decoded = decode_image(path, high_depth_color=True)
    if decoded.unsupported_content:
        raise UnreadableImageError(path, decoded.unsupported_content)
    with translate_image_errors(path):
        check_aspect_ratio(image := decoded.image)
        digest = hashlib.sha256(decoded.content).hexdigest()[:16]
        checksum = zlib.crc32(image.resize((16, 16), Image.Resampling.NEAREST).convert("RGB").tobytes())
        rgb = image if image.mode in ("L", "RGB") else image.convert("RGB")
        thumbnail = rgb.convert("L").resize((4, 4), Image.Resampling.BILINEAR, reducing_gap=32).tobytes().hex()
        statistics = compute_pixel_statistics(decoded) or None
        return [image.size, digest, checksum, thumbnail, decoded.orientation, classify_appearance(image), statistics]


def inspect_files(root: Path, kind: str, paths: Sequence[Path], inspect: Callable[[Path], list[Any]]) -> list[Any]:
    """Return `inspect(path)` for each path, or an error message for a file that cannot be read."""

    def try_inspect(i: int) -> list[Any] | str:
        try:
            return inspect(paths[i])
        except UnreadableImageError as error:
            return error.reason

    with Cache(root, kind) as cache, ThreadPool() as pool:
        signatures = [get_stat_signature(path) for path in paths]
        results = list(map(cache.get, paths, signatures))
        uncached = [i for i, value in enumerate(results) if value is None]
        values = tqdm(
            pool.imap(try_inspect, uncached, 16), "checking", len(uncached), leave=False, disable=None, delay=2
        )
        for i, value in zip(uncached, values, strict=True):
            results[i] = value
            if not isinstance(value, str):  # an error may be transient, as with a network file system
                cache.put(paths[i], signatures[i], value)
    return results
