"""Detection of images that are copies of others, although their files differ."""

import hashlib
from pathlib import Path

import numpy as np
from PIL import Image

from .cache import Cache
from .description import Sample
from .images import decode_image
from .inspection import inspect_files
from .listing import group_by_key

_LOSSY_FORMATS = {"JPEG", "MPO", "WEBP", "AVIF", "JPEG2000"}
_MIN_SIDE = 48
# Euclidean distances between thumbnails. Rounding alone gives up to 4.
_MAX_COPY_DISTANCE, _ROUNDING_DISTANCE = 8, 4
# Differences in 8-bit levels, at a third of the smaller resolution. JPEG keeps luminance better than color.
_MAX_LUMINANCE_ERROR, _MAX_CHANNEL_ERROR = 16, 48
_MAX_RELATIVE_ERROR = 0.2  # of the difference between adjacent pixels
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def get_source_id(sample: Sample) -> str:
    """Return an id that Roboflow's augmentations of one image, named `<image>.rf.<hash>.jpg`, have in common."""
    source_name, marker, _ = sample.path.name.partition(".rf.")
    return source_name + marker if marker else sample.digest


def find_copies(root: Path, samples: list[Sample], originals: list[Sample]) -> set[str]:
    """Return the digests of the `samples` that show the same image as one of `originals`."""
    if not samples or not originals:
        return set()
    source_ids = {key for original in originals for key in (original.digest, get_source_id(original))}
    copies = {sample.digest for sample in samples if {sample.digest, get_source_id(sample)} & source_ids}
    for find in (_find_equal_pixels, _find_resampled_copies):
        copies |= find(root, [sample for sample in samples if sample.digest not in copies], originals)
    return copies


def _find_equal_pixels(root: Path, samples: list[Sample], originals: list[Sample]) -> set[str]:
    keys = {(s.size, s.thumbnail_checksum) for s in samples} & {(s.size, s.thumbnail_checksum) for s in originals}
    samples, originals = (
        [s for s in group if (s.size, s.thumbnail_checksum) in keys] for group in (samples, originals)
    )
    results = inspect_files(root, "pixels", [sample.path for sample in originals + samples], _hash_pixels)
    hashes = {result[0] for result in results[: len(originals)] if isinstance(result, list)}
    return {s.digest for s, result in zip(samples, results[len(originals) :], strict=True) if result[0] in hashes}


def _hash_pixels(path: Path) -> list[str]:
    decoded = decode_image(path, high_depth_color=True)
    values = decoded.get_high_depth_values()
    return [hashlib.sha256((decoded.image.convert("RGBA") if values is None else values).tobytes()).hexdigest()]


def _find_resampled_copies(root: Path, samples: list[Sample], originals: list[Sample]) -> set[str]:
    """An image with other classes than its match, such as a part with a faint defect, is no copy of it."""
    samples, originals = (
        list({s.digest: s for s in group if min(s.size) >= _MIN_SIDE}.values()) for group in (samples, originals)
    )
    if not samples or not originals:
        return set()
    has_labels = any(original.classes for original in originals)
    copies = set()
    with Cache(root, "copies") as cache:
        for sample, original in _match_thumbnails(samples, originals):
            if has_labels and set(sample.classes) != set(original.classes):
                continue
            if (is_copy := cache.get(sample.digest, original.digest)) is None:
                cache.put(sample.digest, original.digest, is_copy := _is_resampled_copy(sample.path, original.path))
            if is_copy:
                copies.add(sample.digest)
    return copies


def _match_thumbnails(samples: list[Sample], originals: list[Sample]) -> list[tuple[Sample, Sample]]:
    """Pair each sample with the original of the nearest thumbnail, unless three other images are about as near.

    Those are originals, and samples of their size. So the frames of a fixed camera, which all look alike, are neither
    decoded again nor taken for copies, even if few of them are originals.
    """
    from scipy.spatial import KDTree  # slow to import

    # A tree cannot divide equal points, and would search them one by one.
    groups = list(group_by_key((original.thumbnail, original) for original in originals).values())
    tree = KDTree(_stack_thumbnails([group[0] for group in groups]))
    # If all thumbnails are alike, an exact search takes quadratic time. A growing eps keeps a query's cost about level.
    eps = max(3, len(groups) ** (1 / 6))
    distances, nearest = tree.query(_stack_thumbnails(samples), 3, eps, distance_upper_bound=2 * _MAX_COPY_DISTANCE)
    pairs = {i: (samples[i], groups[nearest[i, 0]][0]) for i in np.flatnonzero(distances[:, 0] <= _MAX_COPY_DISTANCE)}
    has_same_size = np.zeros(len(samples), bool)
    has_same_size[list(pairs)] = [sample.size == original.size for sample, original in pairs.values()]
    # The index len(groups) stands for a missing neighbor.
    image_counts = np.array([*map(len, groups), 0]) + np.bincount(nearest[has_same_size, 0], minlength=len(groups) + 1)
    is_near = distances <= np.maximum(2 * distances[:, :1], _ROUNDING_DISTANCE)
    other_counts = (image_counts[nearest] * is_near).sum(1) - has_same_size
    return [pair for i, pair in pairs.items() if other_counts[i] < 3]


def _stack_thumbnails(samples: list[Sample]) -> np.ndarray:
    return np.frombuffer(b"".join(sample.thumbnail for sample in samples), np.uint8).reshape(len(samples), -1)


def _is_resampled_copy(*paths: Path) -> bool:
    """Whether two images differ nowhere by more than resizing and lossy compression explain."""
    files = [decode_image(path) for path in paths]
    images = [file.image for file in files]
    if images[0].size == images[1].size and _LOSSY_FORMATS.isdisjoint(image.format for image in images):
        return False
    if any(file.get_high_depth_values() is not None for file in files):
        return False
    width, height = (min(sides) // 3 for sides in zip(images[0].size, images[1].size, strict=True))
    first, second = (
        np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR), np.float32)
        for image in images
    )
    luminance, error = first @ _LUMINANCE_WEIGHTS, (first - second) @ _LUMINANCE_WEIGHTS
    detail = sum(np.square(np.diff(luminance, axis=axis)).mean() for axis in (0, 1))
    return bool(
        np.abs(error).max() <= _MAX_LUMINANCE_ERROR
        and np.abs(first - second).max() <= _MAX_CHANNEL_ERROR
        and np.square(error).mean() < _MAX_RELATIVE_ERROR**2 * detail
    )
