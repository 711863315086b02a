"""Checks for masks whose values are not class labels."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from ..errors import format_list
from .description import DataSet, Sample
from .mask_statistics import MaskStatistics
from .masks import format_mask_value

Masks = dict[Path, MaskStatistics]


def check_not_interpolated(
    data: DataSet, masks: Masks, by_color: bool, named_values: Collection[int], ignore: int | None
) -> bool:
    """Report values that occur only between two classes, as interpolation creates them. Return True if none do."""
    pixel_counts = _sum_counts(masks, by_color, "pixel_counts")
    gradient_counts = _sum_counts(masks, by_color, "gradient_counts")
    blended_values = {value for value, count in pixel_counts.items() if gradient_counts[value] >= 0.9 * count}
    blended_values.discard(ignore)
    # Noise has no regions, and so no edges.
    if not blended_values or max(pixel_counts.values()) < pixel_counts.total() / 10:
        return True
    values = format_list(format_mask_value(value, by_color) for value in sorted(blended_values))
    if len(blended_values) == 1 and blended_values <= set(named_values):
        data.notes.append(f"The value {values} occurs only along the edges of others. As it has a name, it is a class.")
        return True
    examples = data.format_paths(_find_masks_with(masks, blended_values, by_color), 3)
    data.problems.append(
        f"the masks were smoothed, or resized with interpolation: in {examples}, the values {values} occur only along "
        "edges. Make them again with hard edges, and resize by the nearest neighbor. If one such value is a class of "
        "outlines, name the classes in a classes.txt."
    )
    return False


def check_not_instance_ids(data: DataSet, masks: Masks, by_color: bool, classes: Collection[int]) -> None:
    """Report values that count from 1 in each mask, or that each occur in only one mask."""
    all_value_sets = (set(mask.get_values(by_color)).intersection(classes) - {0} for mask in masks.values())
    value_sets = list(filter(None, all_value_sets))
    counts = set(map(len, value_sets))
    consecutive_count = sum(max(mask_values) == len(mask_values) for mask_values in value_sets)
    are_consecutive = len(counts) > 1 and consecutive_count >= 0.9 * len(value_sets)
    image_counts = Counter(value for mask_values in value_sets for value in mask_values)
    unique_count = list(image_counts.values()).count(1)
    are_unique = len(value_sets) > 3 and len(image_counts) > 7 and unique_count >= 0.9 * len(image_counts)
    if are_unique or (are_consecutive and max(counts) > 2):
        (data.problems if are_unique or (len(counts) > 2 and max(counts) > 3) else data.notes).append(
            f"The masks' {len(image_counts)} values look like instance ids, not classes. Give each class one "
            "value, or export them as COCO for a detector. If they are classes, name them in a classes.txt."
        )


def check_consistent_mode(data: DataSet, masks: Masks) -> None:
    """Report a mix of index masks and color masks, whose values would become separate classes."""
    color_masks = [path for path, mask in masks.items() if mask.values is None]
    index_masks = [path for path, mask in masks.items() if not mask.has_palette and 1 in (mask.values or ())]
    if color_masks and index_masks:
        outliers = data.format_paths(color_masks if len(color_masks) < len(index_masks) else index_masks)
        data.problems.append(f"some masks hold colors and others class indices. The minority is {outliers}.")


def check_not_binary(data: DataSet, masks: Masks) -> None:
    """Report masks of 0 and 255 with a few other values, whose foreground the default ignore index would remove."""
    pixel_counts = _sum_counts(masks, False, "pixel_counts")
    others = {value: count for value, count in pixel_counts.items() if value > 0 and value != 255}
    nearly_white = max(others, default=0) > 127 and sum(others.values()) < pixel_counts[255] / 5
    splits = [[masks[sample.mask] for sample in samples if sample.mask in masks] for samples in (data.train, data.val)]
    mixed = any(sum(mask.values == [0, 255] for mask in split) > max(1, len(split) / 2) for split in splits)
    with_white = [mask.values for mask in masks.values() if mask.values and 255 in mask.values]
    never_together = others.keys() == {1} and [0, 255] in with_white and not any(1 in values for values in with_white)
    if others and (nearly_white or mixed or never_together):
        outliers = data.format_paths(_find_masks_with(masks, set(others), by_color=False))
        data.problems.append(
            f"the masks look like two classes, 0 and 255, but {outliers} also hold {format_list(sorted(others))}. Save "
            "them all with the same two values, or name each level in a classes.txt, or pass --ignore-index 255 if "
            "that does mean unlabeled."
        )


def check_exif_orientation(data: DataSet, pairs: list[tuple[Sample, MaskStatistics]]) -> None:
    """Report images with an EXIF orientation that their masks lack, unless the mask's shape shows it is upright."""
    transposed = [sample for sample, mask in pairs if sample.orientation not in (1, mask.orientation)]
    provably_upright = [sample for sample in transposed if sample.orientation > 4 and sample.size[0] != sample.size[1]]
    if ambiguous := [data.get_relative_name(s.path) for s in transposed if s.orientation < 5 or s.size[0] == s.size[1]]:
        message = f"EXIF rotates or mirrors {format_list(ambiguous)}, but not their masks"
        if provably_upright or (data.has_given_labels and data.is_resumed):
            data.notes.append(f"{message}, which are taken to be upright.")
        else:
            data.problems.append(
                f"{message}, so they may not match. If the masks were drawn on the upright images, save "
                "those upright (mogrify -auto-orient). If not, remove their orientation (exiftool -Orientation=)."
            )


def _find_masks_with(masks: Masks, values: set[int], by_color: bool) -> list[Path]:
    return [path for path, mask in masks.items() if values.intersection(mask.get_values(by_color))]


def _sum_counts(masks: Masks, by_color: bool, field: str) -> Counter[int]:
    totals: Counter[int] = Counter()
    for mask in masks.values():
        for value, count in zip(mask.get_values(by_color), getattr(mask, field), strict=True):
            totals[value] += count
    return totals
