"""The output of labelme_json_to_dataset: a directory per image, with img.png, label.png and its own class names."""

from collections.abc import Iterator
from pathlib import Path

from ..description import Sample
from ..listing import group_by_key
from .segmentation import SegmentationFormat


class LabelmeMasks(SegmentationFormat):
    name, description = "labelme-masks", "labelme's label.png masks"

    def detect(self) -> bool:
        images = [path for path in self.index.images if path.name == "img.png"]
        masks = [path for path in self.index.images if path.name == "label.png"] if images else []
        directories = {path.parent for path in masks}
        self.inputs = [path for path in images if path.parent in directories]
        self.label_files = masks
        self.other_files = {directory / "label_viz.png" for directory in directories}
        return bool(self.inputs)

    def list_splits(self) -> dict[str, list[Path]]:
        # The innermost directory is named after the image, and so is not a split.
        return group_by_key((self.layout.get_split(path.parent), path) for path in self.inputs)

    def read_samples(self, items: list[Path]) -> Iterator[Sample]:
        return (Sample(path, mask=path.with_name("label.png")) for path in items)
