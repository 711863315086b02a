"""YOLO's text file per image, with boxes or polygons, in the layouts of Ultralytics, Roboflow, CVAT and Darknet."""

import contextlib
import re
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from ..cache import get_stat_signature
from ..class_names import PLAIN_NAME_FILES, ClassNameFiles, map_ids_to_names
from ..file_index import LabelFileError
from ..layout import parse_split, split_words
from ..objects import Annotation, compute_bounds
from ..split_lists import read_split_lists
from ..yaml_config import YamlConfig, read_config_splits, read_yaml_configs
from .detection import KEYPOINTS, ImageAnnotations
from .per_image import PerImageFormat

_NAME_FILES = (*PLAIN_NAME_FILES, "_darknet.labels", "notes.json")
_FIRST_ROW = re.compile(r"\s*\d+(\.0*(e\+0\d)?)?([ \t]+[-+.,\deE]+){4,}[ \t]*(\r|\n|$)")
_MAX_PROBED_FILES = 50


class Yolo(PerImageFormat):
    name, description = "yolo", "YOLO text files"
    box_convention = "In YOLO a box is the center's x and y, the width and the height, as fractions of the image."
    omits_empty_files = True

    def detect(self) -> bool:
        files = [file for file in self.index.find_by_suffix(".txt") if file.name.lower() not in _NAME_FILES]
        paired = set(self.filter_by_image_names(files))
        # Beside the images, a text file with another name is a README or a list.
        directories = {file.parent for file in paired if self.layout.get_role(file) == "label"}
        self.select_label_files([file for file in files if file in paired or file.parent in directories])
        self.names_by_file: dict[Path | None, dict[int, str]] = {}
        self.probed_texts = []
        non_empty = (file for file in self.label_files if file.is_file() and file.stat().st_size)
        for file in islice(non_empty, _MAX_PROBED_FILES):
            with contextlib.suppress(LabelFileError):
                self.probed_texts.append(self.index.read_text(file, retain=True))
        if not self.probed_texts:  # no image has an object
            return bool(directories) and not self.index.has_class_directories
        return any(map(_FIRST_ROW.match, self.probed_texts))

    @cached_property
    def configs(self) -> dict[Path, YamlConfig]:
        return read_yaml_configs(self.index)

    @cached_property
    def name_files(self) -> ClassNameFiles:
        paths = self.index.find_by_name(_NAME_FILES) + self.index.find_by_suffix(".names")
        return ClassNameFiles(self.index, self.configs, paths)

    @cached_property
    def extra_columns(self) -> str:
        """What follows the box in every row, if rows that are as long as a polygon are boxes; or ''."""
        if any(config.has_keypoints for config in self.configs.values()):
            return KEYPOINTS
        return _infer_extra_columns([line.split() for text in self.probed_texts for line in text.splitlines()])

    def list_splits(self) -> dict[str, list[Path]]:
        """Take the splits from the YAML file; or else from Darknet's lists; or else from the directories."""
        by_directory = super().list_splits()
        if not (splits := read_config_splits(self.index, self.configs, self.images)):
            paths = sorted(set(self.index.find_by_suffix(".txt")) - set(self.label_files) - self.other_files)
            lists = [(parse_split(p.stem), p) for p in paths if parse_split(p.stem) and len(split_words(p.stem)) == 1]
            splits = read_split_lists(self.index, lists, self.list_candidate_images()) if lists else by_directory
        train = set(splits.get("train", ()))
        if train.issuperset(splits.get("val", ())):  # Ultralytics requires `val`, so people repeat `train`
            splits["val"] = [image for image in by_directory.get("val", ()) if image not in train]
        return splits

    def parse_file(self, label_file: Path, image: Path) -> ImageAnnotations:
        signature, objects = get_stat_signature(label_file), []
        name_file = self.name_files.find_file(label_file.parent)
        if name_file not in self.names_by_file:
            self.names_by_file[name_file] = map_ids_to_names(self.name_files.read_names(name_file)) if name_file else {}
        names = self.names_by_file[name_file]
        for line_number, line in enumerate(self.index.read_text(label_file).splitlines(), 1):
            if fields := line.split():
                class_id, annotation = self._parse_row(fields, line_number)
                if name_file and class_id not in names:
                    source = self.data.get_relative_name(name_file)
                    raise ValueError(f"line {line_number} has class {class_id}, which {source} does not name")
                objects.append(annotation | {"id": line_number, "label": names.setdefault(class_id, str(class_id))})
        return ImageAnnotations(image, label_file, signature and f"{signature} {self.extra_columns}", objects)

    def convert_to_pixels(self, annotation: Annotation, size: tuple[int, int]) -> Annotation:
        def scale_coordinates(values: list[float]) -> list[float]:
            return [round(value * size[i % 2], 2) for i, value in enumerate(values)]  # undoes the file's rounding

        polygons = list(map(scale_coordinates, annotation.get("segmentation", ())))
        return annotation | {"bbox": scale_coordinates(annotation["bbox"]), "segmentation": polygons}

    def get_class_ids(self, entries: list[ImageAnnotations]) -> dict[str, int]:
        """Return the ids of the training split, whose class-name file was read first."""
        if None in self.names_by_file:
            configs = self.data.format_paths(self.configs)
            reason = f"{configs} has no names" if configs else "There is no data.yaml or classes.txt"
            self.data.notes.append(f"{reason}, so the classes are named by their ids.")
        elif self.names_by_file:
            self.data.notes.append(
                f"The class names are from {self.data.format_paths(filter(None, self.names_by_file))}."
            )
        ids: dict[str, int] = {}
        for class_id, name in sorted(next(iter(self.names_by_file.values()), {}).items()):
            ids.setdefault(name, class_id)
        training_names = {item["label"] for entry in entries[: len(self.data.train)] for item in entry.objects}
        for name in sorted(training_names - ids.keys()):  # from the file of a second training directory
            ids[name] = max(ids.values(), default=0) + 1
        return ids

    def _parse_row(self, fields: list[str], line_number: int) -> tuple[int, Annotation]:
        try:
            class_id, *values = map(float, fields)
        except ValueError:
            start = " ".join(fields[:6])
            raise ValueError(f"line {line_number} must hold only numbers such as 0.25, and has '{start}'") from None
        if len(values) > 4 and (extra := self.extra_columns or (len(values) == 5 and _identify_column(values[4]))):
            self.skipped_counts[extra] += 1
            values = values[:4]
        if not class_id.is_integer() or class_id < 0 or len(values) < 4 or len(values) % 2:
            raise ValueError(
                f"line {line_number} has {len(fields)} numbers from {fields[0]} on. It needs a class id, then the "
                "center's x and y, the width and the height, or else a polygon's points. Remove a confidence or angle."
            )
        if outside := [value for value in values if not -0.5 <= value <= 1.5]:
            raise ValueError(f"line {line_number} has {outside[0]:g}, but YOLO's coordinates are fractions, 0 to 1")
        if len(values) > 4:
            return int(class_id), {"bbox": compute_bounds([values]), "segmentation": [values]}
        x, y, width, height = values
        return int(class_id), {"bbox": [x - width / 2, y - height / 2, width, height]}


def _identify_column(value: float) -> str:
    """Return what a single number after a box is, or '' if that is unknown."""
    if value.is_integer():
        return "track ids in the sixth column"
    return "sixth columns, which look like the confidence of a prediction" if 0 < value < 1 else ""


def _infer_extra_columns(rows: list[list[str]]) -> str:
    """Distinguish boxes with further columns from polygons, by a sample of the data set's rows."""
    try:
        table = np.array([row[1:] for row in rows if row], float)
    except ValueError:  # rows of different lengths are polygons
        return ""
    if table.ndim != 2 or table.shape[1] < 6 or not np.isfinite(table).all():
        return ""
    extra = table[:, 4:]
    if extra.shape[1] == 2 and (extra[:, 1] % 1 == 0).all() and extra[:, 1].max() > 1:
        return "confidences and track ids after a box"
    if extra.shape[1] % 3 == 0 and np.isin(extra[:, 2::3], (0, 1, 2)).all():  # x, y and visibility
        return KEYPOINTS
    if extra.shape[1] % 2 == 0 and _are_boxes_with_keypoints(table.reshape(len(table), -1, 2)):
        return KEYPOINTS
    return ""


def _are_boxes_with_keypoints(rows: np.ndarray) -> bool:
    """Whether the first two points of each row, of shape (rows, points, 2), are a center and a size, not vertices."""
    center, size, points = rows[:, 0], rows[:, 1], rows[:, 2:]
    points = np.where(points.any(-1, keepdims=True), points, center[:, None])  # (0, 0) marks an absent keypoint
    box_is_in_image = (np.abs(center - 0.5) + size / 2 < 0.52).all(-1)
    points_are_in_box = (np.abs(points - center[:, None]) <= 0.6 * size[:, None]).all((1, 2))
    # Small polygons near the image's center pass both tests. But a vertex is on the outline, and near the next one.
    offsets = points - center[:, None]
    angles = np.sort(np.arctan2(offsets[..., 1], offsets[..., 0]))
    center_is_interior = np.diff(angles, append=angles[:, :1] + 2 * np.pi).max(-1) < 0.95 * np.pi
    extent = np.abs(offsets).max((1, 2))
    size_is_distant = np.abs(size - center).max(-1) > 2 * extent
    return (box_is_in_image & points_are_in_box).mean() >= 0.9 and (center_is_interior | size_is_distant).mean() > 0.5
