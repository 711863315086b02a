"""Selection of the one conversion to 8-bit RGB that preserves the content of a data set's images."""

import math
from typing import Any

import numpy as np
from PIL import ImageStat

from ..errors import format_list
from .description import Alpha, DataSet, Pixels
from .images import DecodedImage, to_8_bits, to_rgb

PixelStatistics = dict[str, Any]  # of one image; empty for an ordinary 8-bit photo

_BACKGROUNDS: tuple[Alpha, ...] = ("white", "black", "grey")
_OUTLIER_FRACTION = 1e-4  # the fraction of an image's pixels that may be dead or hot
_MIN_CONTRAST = 4  # of 255 levels
_MAX_DARK_LEVEL = 2**14 - 1  # a quarter of the 16-bit range


def compute_pixel_statistics(decoded: DecodedImage) -> PixelStatistics:
    statistics: PixelStatistics = {}
    if (values := decoded.get_high_depth_values()) is not None:
        statistics = _compute_value_range(values)
        decoded = DecodedImage(
            to_8_bits(decoded, Pixels(statistics["low"], max(statistics["high"], statistics["low"] + 1e-3)))
        )
    image = decoded.image
    if image.has_transparency_data and (alpha := image.convert("RGBA").getchannel("A").histogram())[255] < sum(alpha):
        alpha_modes: tuple[Alpha, ...] = (*_BACKGROUNDS, "drop")
        statistics["contrast"] = {
            alpha_mode: max(ImageStat.Stat(to_rgb(decoded, Pixels(alpha=alpha_mode))).stddev)
            for alpha_mode in alpha_modes
        }
        statistics["translucent"] = 2 * sum(alpha[1:250]) > sum(alpha) or alpha[0] == sum(alpha)
        if max(statistics["contrast"].values()) < 0.1:
            statistics["color"] = to_rgb(decoded, Pixels()).getpixel((0, 0))
    elif "low" not in statistics:
        extrema: Any = (image if image.mode == "RGB" else image.convert("RGB")).getextrema()
        if all(high - low <= 1 for low, high in extrema):
            statistics["color"] = [low for low, _ in extrema]
    return statistics


def choose_pixels(data: DataSet, image_statistics: dict[str, PixelStatistics]) -> Pixels:
    """Choose the conversion from `image_statistics`, which maps image names to their non-empty statistics."""
    low, high = _choose_range([statistics for statistics in image_statistics.values() if "low" in statistics])
    if high is not None:
        data.notes.append(f"In images of more than 8 bits, the values from {low:g} to {high:g} are black to white.")
    alpha = _choose_alpha([statistics for statistics in image_statistics.values() if "contrast" in statistics])
    if alpha == "drop":
        data.notes.append("The images' fourth channel does not look like transparency, and is not used.")
    elif alpha != "white":
        data.notes.append(f"Transparent pixels are composited on {alpha}, because some images are blank on white.")
    return Pixels(low, high, alpha)


def check_pixel_conversion(data: DataSet, image_statistics: dict[str, PixelStatistics], image_count: int) -> None:
    """Report the images that `data.pixels` makes blank or nearly black."""
    pixels = data.pixels
    messages = data.notes if data.is_resumed else data.problems
    if pixels.high is None:
        outside = "its pixels lie outside 0 to 65535, or 0 to 1 for floats: save it with 8 or 16 bits"
        data.problems += [
            f"{name}: {outside}" for name, statistics in image_statistics.items() if statistics.get("outside")
        ]
        ranges = [
            statistics for statistics in image_statistics.values() if "low" in statistics and not statistics["float"]
        ]
        high = _choose_range(ranges)[1]
        if data.evaluation_split and high is not None and high <= _MAX_DARK_LEVEL:
            data.problems.append(
                f"{len(ranges)} of {image_count} images store values up to {high:g} in 16 bits. They would be nearly "
                "black, as the model was trained on full-range images. Scale them to 0 to 255, or to 0 to 65535."
            )
    if blank := [name for name, statistics in image_statistics.items() if _becomes_blank(statistics, pixels)]:
        (messages if 4 * len(blank) > image_count else data.notes).append(
            f"{len(blank)} of {image_count} images are blank once they are read, because their value range or their "
            f"transparency is unlike that of the {'training images' if data.evaluation_split else 'others'}: "
            f"{format_list(blank)}. Save all images in the same way."
        )
    uniform_colors = [
        statistics.get("color") or [statistics["low"]] * 3
        for statistics in image_statistics.values()
        if _is_uniform(statistics)
    ]
    if (
        len(uniform_colors) == image_count > 1
        and np.ptp(uniform_colors, axis=0).max() <= 1
        and not data.evaluation_split
    ):
        messages.append(f"all {image_count} images are blank, in one color, as is {next(iter(image_statistics))}")


def _compute_value_range(values: np.ndarray) -> PixelStatistics:
    is_float = values.dtype.kind == "f"
    # These values mark saturation or missing data, and are not part of the range.
    valid = values[np.abs(values) < 1e30] if is_float else values[(values != 65535) & (values != -32768)]
    valid = valid if valid.size else np.nan_to_num(values.ravel()[:1], posinf=0, neginf=0)
    if (minimum := valid.min()) <= -99 and (rest := valid[valid != minimum].astype(float)).size:
        valid = rest if rest.min() - minimum > np.ptp(rest) else valid  # such as −9999
    outlier_count = int(_OUTLIER_FRACTION * valid.size)
    low, high = np.partition(valid, [outlier_count, -1 - outlier_count])[[outlier_count, -1 - outlier_count]].tolist()
    if low == high:  # the outliers are the only content
        low, high = float(valid.min()), float(valid.max())
        high = high if is_float or low < high else float(values.max())
    outside = bool((values < 0).any() or (values > (1 if is_float else 65535)).any())
    return {"low": low, "high": high, "float": is_float, "outside": outside}


def _choose_range(ranges: list[PixelStatistics]) -> tuple[float, float | None]:
    """Prefer the range of a whole bit depth, which also covers other images from the same camera."""
    if not ranges:
        return 0, None
    ranges = [
        statistics for statistics in ranges if not statistics["low"] == statistics["high"] < 0
    ] or ranges  # those with no data at all
    if (
        not any(statistics["outside"] for statistics in ranges)
        and len({statistics["float"] for statistics in ranges}) > 1
    ):
        return 0, None  # each kind has its full range
    low, high = min(statistics["low"] for statistics in ranges), max(statistics["high"] for statistics in ranges)
    if low == high:
        return (0, None) if not any(statistics["outside"] for statistics in ranges) else (low, low + 1)
    if low < -0.05 * high or low > 0.75 * high:  # as in CT scans and thermal images
        return low, high
    is_float = all(statistics["float"] for statistics in ranges)
    if is_float and high < 32:
        white_level = 1 if 0.25 < high < 1.25 else high
    else:
        white_level = 255 if 32 <= high <= 255 else 2 ** math.ceil(math.log2(high + 1)) - 1
    is_full = white_level == (1 if is_float else 65535) and not any(statistics["outside"] for statistics in ranges)
    return 0, None if is_full else white_level


def _choose_alpha(transparent: list[PixelStatistics]) -> Alpha:
    data_channels = [
        statistics for statistics in transparent if statistics["translucent"] and statistics["contrast"]["drop"] >= 1
    ]
    if 2 * len(data_channels) > len(transparent):
        return "drop"
    return min(
        _BACKGROUNDS, key=lambda alpha_mode: sum(_loses_contrast(statistics, alpha_mode) for statistics in transparent)
    )


def _loses_contrast(statistics: PixelStatistics, alpha: Alpha) -> bool:
    return statistics["contrast"][alpha] < max(statistics["contrast"][alpha_mode] for alpha_mode in _BACKGROUNDS) / 4


def _is_uniform(statistics: PixelStatistics) -> bool:
    return "color" in statistics or ("low" in statistics and statistics["low"] == statistics["high"])


def _becomes_blank(statistics: PixelStatistics, pixels: Pixels) -> bool:
    if _is_uniform(statistics):
        return False
    if "low" in statistics:
        white_level = pixels.high if pixels.high is not None else 1 if statistics["float"] else 65535
        if 255 * (min(statistics["high"], white_level) - max(statistics["low"], pixels.low)) < _MIN_CONTRAST * (
            white_level - pixels.low
        ):
            return True
    return "contrast" in statistics and statistics["contrast"][pixels.alpha] < min(
        1, max(statistics["contrast"].values()) / 4
    )
