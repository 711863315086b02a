"""Identification of mask files by their names and their content, so that none is trained on as an image."""

import re
from pathlib import Path

from ..errors import UnreadableImageError
from .images import SUFFIXES, decode_image
from .listing import group_by_key, normalize_unicode
from .masks import classify_appearance

_MASK_SUFFIX = re.compile(
    rf"([_-](mask(_\d)?|label|segmentation|seg|gt|l)|{'|'.join(map(re.escape, sorted(SUFFIXES)))}){{1,2}}$",
    re.IGNORECASE,
)
_LOSSY_SUFFIXES = (".jpg", ".jpeg")
_MAX_PROBED_FILES = 7


def strip_mask_suffix(stem: str) -> str:
    """Return the image's stem for the stem of a mask, such as '1_mask' or '1.tif'."""
    return _MASK_SUFFIX.sub("", stem)


def get_image_number(path: Path) -> str:
    """Return the first number in the file name, which '21_training' shares with '21_manual1'; or else the stem."""
    return match[0] if (match := re.search(r"\d+", path.stem)) else strip_mask_suffix(path.stem)


def contains_masks(paths: list[Path]) -> bool:
    """Whether any of a sample of `paths` has the few colors of a mask."""
    return any(
        path.suffix.lower() not in _LOSSY_SUFFIXES and _probe_image(path)[0] == "mask" for path in _sample_paths(paths)
    )


def find_adjacent_masks(images: list[Path]) -> dict[Path, Path]:
    """Map each mask that is in its image's directory, as 1.png or 1_mask.png for 1.jpg, to that image."""
    if all(path.suffix.lower() in _LOSSY_SUFFIXES for path in images):
        return {}
    groups = group_by_key(((path.parts[:-1], strip_mask_suffix(normalize_unicode(path.stem))), path) for path in images)
    pairs: dict[Path, Path] = {}
    for paths in groups.values():
        if len(paths) > 1:
            image, *masks = sorted(paths, key=lambda path: (len(path.stem), path.suffix.lower() == ".png"))
            pairs |= {mask: image for mask in masks if mask.suffix.lower() not in _LOSSY_SUFFIXES}
    probes = [(_probe_image(mask), _probe_image(pairs[mask])) for mask in _sample_paths(list(pairs))]
    match_count = sum(mask[0] != image[0] == "photo" and mask[1] == image[1] for mask, image in probes)
    return pairs if 2 * match_count > len(probes) else {}


def _sample_paths(paths: list[Path]) -> list[Path]:
    return paths[:: len(paths) // _MAX_PROBED_FILES + 1]


def _probe_image(path: Path) -> tuple[str, tuple[int, int] | None]:
    """Return the appearance and the size. An unreadable file is reported later, if it is used."""
    try:
        image = decode_image(path).image
    except UnreadableImageError:
        return "", None
    return classify_appearance(image), image.size
