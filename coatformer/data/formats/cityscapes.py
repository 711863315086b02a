"""Cityscapes, and CVAT's export in its layout."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..class_names import ClassName
from ..description import Sample
from ..listing import group_by_key, normalize_unicode
from ..mask_checks import Masks
from .segmentation import SegmentationFormat

_IMAGE_SUFFIX = "_leftImg8bit"
_MASK_NAME = re.compile(r"(.+)_(gt(?:Fine|Coarse)_\w+)")
_MASK_KINDS = [
    f"{quality}_{kind}" for quality in ("gtFine", "gtCoarse") for kind in ("labelIds", "labelTrainIds", "color")
]
_CITY_FRAME = re.compile(r".+_\d{6}_\d{6}_gt")
# The classes that the benchmark scores, by their ids. Their indices here are their "train ids".
_CLASSES = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light"}
_CLASSES |= {20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car"}
_CLASSES |= {27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"}
_ALL_IDS = set(range(34))

Frame = tuple[str, str, str]  # the split, the city and the name, which an image and its masks share


class Cityscapes(SegmentationFormat):
    name, description = "cityscapes", "Cityscapes masks"

    def detect(self) -> bool:
        matches = [
            (path, match) for path in self.index.images if "_gt" in path.name and (match := _MASK_NAME.match(path.stem))
        ]
        kinds = {match[2] for _, match in matches}
        self.kind = next((kind for kind in _MASK_KINDS if kind in kinds), "")
        self.masks = {self._get_frame(path, match[1]): path for path, match in matches if match[2] == self.kind}
        self.inputs = [path for path in self.images if path.stem.endswith(_IMAGE_SUFFIX)] if self.masks else []
        self.label_files = list(self.masks.values())
        self.other_files = {path for path, _ in matches} - set(self.label_files)
        return bool(self.inputs)

    def list_splits(self) -> dict[str, list[Path]]:
        # Only the coarse masks cover train_extra.
        used = [path for path in self.inputs if "Coarse" in self.kind or "train_extra" not in path.parts]
        return group_by_key((self.layout.get_split(path), path) for path in used)

    def read_samples(self, items: list[Path]) -> Iterator[Sample]:
        for path in items:
            if mask := self.masks.get(self._get_frame(path, path.stem.removesuffix(_IMAGE_SUFFIX))):
                yield Sample(path, mask=mask)
            else:
                self.data.add_problem(path, f"it has no mask whose name ends in _{self.kind}")

    def get_standard_classes(self, masks: Masks) -> tuple[list[ClassName], set[int]]:
        """Other data in this layout has other classes, so these are only for files that are named like the cities'."""
        has_indices = all(mask.values is not None and _CITY_FRAME.match(path.name) for path, mask in masks.items())
        values = {value for mask in masks.values() for value in mask.get_values(by_color=False)} - {-1, 255}
        if has_indices and self.kind.endswith("TrainIds") and values <= set(range(len(_CLASSES))):
            return [ClassName(name, value=i) for i, name in enumerate(_CLASSES.values())], set()
        if has_indices and self.kind.endswith("labelIds") and values <= _ALL_IDS and values & _CLASSES.keys():
            return [ClassName(name, value=i) for i, name in _CLASSES.items()], _ALL_IDS - _CLASSES.keys()
        return [], set()

    def _get_frame(self, path: Path, frame_name: str) -> Frame:
        directories = self.layout.get_directories(path)
        inner = [name for name in directories[-1:] if not re.search("leftImg8bit|gtFine|gtCoarse", name)]
        return self.layout.get_split(path), normalize_unicode("".join(inner)), normalize_unicode(frame_name)
