"""The base class of the formats that give each image a mask of classes."""

from pathlib import Path

from ...errors import format_list
from ..class_names import ClassName, ClassNameFiles
from ..description import DataSet, Labels, Sample
from ..inspection import inspect_files, inspect_images
from ..listing import group_by_key
from ..mask_checks import Masks, check_exif_orientation
from ..mask_classes import VOC_VOID, infer_mask_labels, map_values_to_names, needs_color_lookup
from ..mask_statistics import MaskStatistics, compute_mask_statistics
from ..masks import IGNORE_INDEX, format_mask_value, uses_alpha
from ..yaml_config import YamlConfig
from .base import Format

_COLOR_MAP_FILES = ("labelmap.txt", "label_colors.txt", "_classes.csv", "class_dict.csv")
_NAME_FILES = (*_COLOR_MAP_FILES, "class_names.txt", "classes.txt", "label_names.txt")

Pairs = list[tuple[Sample, MaskStatistics]]


class SegmentationFormat(Format[Sample]):
    """`detect` sets `label_files` to the masks, and `other_files` to any other image files that are not inputs."""

    task = "segmentation"

    def get_yaml_configs(self) -> dict[Path, YamlConfig]:
        """Return the YAML files that describe these masks."""
        return {}

    def get_standard_classes(self, masks: Masks) -> tuple[list[ClassName], set[int]]:
        """Return the format's own classes and its unlabeled values, for a data set without a class-name file."""
        return [], set()

    def read(self) -> None:
        data = self.data
        data.train, data.val = self.read_train_and_val()
        inspect_images(data)
        if not (masks := _inspect_masks(data)):
            return
        name_files = ClassNameFiles(self.index, self.get_yaml_configs(), self.index.find_by_name(_NAME_FILES))
        standard_names, void_values = ([], set()) if name_files.paths else self.get_standard_classes(masks)
        samples_by_file = group_by_key(
            (name_files.find_file(sample.mask.parent), (sample, masks[sample.mask]))
            for sample in data.train + data.val
            if sample.mask in masks
        )
        names = {file: name_files.read_names(file) if file else standard_names for file in samples_by_file}
        first = max(names, key=lambda file: len(names[file]) > 1)  # a file with one name is for an empty mask
        differing = [file for file in names if names[file] != names[first]]
        if not data.has_given_labels:
            alike = (pair for file, pairs in samples_by_file.items() if names[file] == names[first] for pair in pairs)
            reference_masks = {sample.mask: mask for sample, mask in alike if sample.mask}
            data.labels = infer_mask_labels(data, reference_masks, names[first], first, void_values)
            for file in differing:
                _add_classes(data, names[file], samples_by_file[file])
        remapped = []
        for file, pairs in samples_by_file.items():
            match_by_name = bool(data.evaluation_split) or names[file] != names[first]
            if _assign_classes(data, pairs, names[file] if match_by_name else [], file, void_values) and file:
                remapped.append(file)
        if remapped:
            data.notes.append(f"Matched by name, because their order differs: {data.format_paths(remapped, 3)}.")


def _collect_values(labels: Labels, pairs: Pairs) -> set[int]:
    return {value for _, mask in pairs for value in mask.get_values(labels.colour_masks) if value >= 0}


def _add_classes(data: DataSet, class_names: list[ClassName], pairs: Pairs) -> None:
    """Add the classes that only another class-name file has, with a value that no other class has."""
    labels, mask_values = data.labels, _collect_values(data.labels, pairs)
    values = labels.values or []
    for value, name in map_values_to_names(class_names, mask_values, labels.ignore, labels.colour_masks).items():
        if value in mask_values and value != labels.ignore and name not in labels.names and len(values) < IGNORE_INDEX:
            taken = {*values, labels.ignore}
            values.append(next(free for free in (value, *range(IGNORE_INDEX + 1)) if free not in taken))
            labels.names.append(name)
            labels.palette = None


def _assign_classes(
    data: DataSet, pairs: Pairs, class_names: list[ClassName], file: Path | None, void: set[int]
) -> bool:
    """Set each sample's classes, by `class_names` or else by `data.labels`. Return whether those two differ."""
    labels, mask_values = data.labels, _collect_values(data.labels, pairs)
    default_names = dict(zip(labels.values or [], labels.names, strict=True))
    all_values = mask_values | default_names.keys()
    names = map_values_to_names(class_names, all_values, labels.ignore, labels.colour_masks) if class_names else {}
    if not names or all(name == format_mask_value(value, labels.colour_masks) for value, name in default_names.items()):
        names, file = default_names, None
        if data.evaluation_split and mask_values >= names.keys():  # then any other value is a further class
            others = {value for value in mask_values - void if value != VOC_VOID}
            names = {value: format_mask_value(value, labels.colour_masks) for value in others} | names
    value_by_name = {name: value for value, name in names.items() if value != labels.ignore}
    values = [value_by_name.get(name) for name in labels.names]
    unknown = [name for name, value in value_by_name.items() if value in mask_values and name not in labels.names]
    if data.evaluation_split:  # `keep_classes` removes them
        unknown = []
    elif unknown:
        message = f"the model has no class {format_list(unknown)}. Its classes are {format_list(labels.names)}."
        data.add_problem(file or data.root, message)
    for sample, mask in pairs:
        by_color = labels.colour_masks or mask.values is None
        present = [value for value in dict.fromkeys(mask.get_values(by_color)) if value != labels.ignore]
        sample.classes = [names[value] for value in present if value in names and names[value] not in unknown]
        sample.mask_values = None if values == labels.values else values
        unnamed = [v for v in present if v not in names and v >= 0 and v not in void and v != VOC_VOID]
        if unnamed and sample.mask:
            reason = f"{data.get_relative_name(file)} has no name" if file else "the model has no class"
            data.add_problem(
                sample.mask, f"{reason} for the value {format_list(format_mask_value(v, by_color) for v in unnamed)}"
            )
    return values != labels.values


def _inspect_masks(data: DataSet) -> Masks:
    """Return the statistics of the valid masks, and report the others."""
    pairs = [(sample, sample.mask) for sample in data.train + data.val if sample.mask]
    paths = [path for _, path in pairs]
    results = inspect_files(data.root, "masks", paths, lambda path: [*vars(compute_mask_statistics(path)).values()])
    masks = {}
    for (sample, path), fields in zip(pairs, results, strict=True):
        mask = fields if isinstance(fields, str) else MaskStatistics(tuple(fields[0]), *fields[1:])
        if isinstance(mask, str):
            data.add_problem(path, mask)
        elif mask.is_lossy:
            data.add_problem(path, "a mask cannot be a JPEG, whose compression changes its values. Export it as PNG.")
        elif mask.values is not None and any(value % 1 for value in mask.values):
            data.add_problem(path, "a mask holds integers, and this one has fractions")
        elif mask.size != sample.size:
            message = "it is {}×{}, but {} is {}×{}".format(
                *mask.size, data.get_relative_name(sample.path), *sample.size
            )
            if mask.size == sample.size[::-1] and max(sample.orientation, mask.orientation) > 4:
                message += ", as EXIF rotates only one of them. Rotate the other too, or remove the EXIF orientation."
            data.add_problem(path, message)
        else:
            masks[path] = mask
    check_exif_orientation(data, [(sample, masks[path]) for sample, path in pairs if path in masks])
    if data.has_given_labels:
        has_alpha = uses_alpha(data.labels)
    else:  # a palette's indices already distinguish its entries
        with_alpha = [mask for mask in masks.values() if mask.needs_alpha()]
        all_have_palette = all(mask.has_palette for mask in with_alpha)
        has_alpha = bool(with_alpha) and (not all_have_palette or needs_color_lookup([*masks.values()]))
    return {path: mask.merge_alpha() for path, mask in masks.items()} if has_alpha else masks
