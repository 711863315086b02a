"""Pascal VOC's XML file per image, in VOC's layout or beside the images."""

import contextlib
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ..cache import get_stat_signature
from ..file_index import LabelFileError
from ..listing import normalize_name
from ..objects import Annotation, compute_bounds
from ..split_lists import read_voc_lists
from .detection import ImageAnnotations
from .per_image import PerImageFormat

_MAX_PROBED_FILES = 20


class Voc(PerImageFormat):
    name, description = "voc", "Pascal VOC XML files"
    box_convention = "In Pascal VOC a box is xmin, ymin, xmax and ymax, in the image's pixels."

    def detect(self) -> bool:
        files = self.index.find_by_suffix(".xml")
        paired = self.filter_by_image_names(files)
        directories = {file.parent for file in (paired if paired or self.index.has_class_directories else files)}
        self.select_label_files([file for file in files if file.parent in directories])
        for file in (paired or self.label_files)[:_MAX_PROBED_FILES]:
            with contextlib.suppress(LabelFileError, ValueError):
                return "<annotation>" in self.index.read_text(file, retain=True) or self._read_root(file) is not None
        return False

    def list_splits(self) -> dict[str, list[Path]]:
        labeled = self.files_by_image
        splits = read_voc_lists(self.index, "main", (*self.images, *labeled), labeled, self.layout)
        return splits or super().list_splits()

    def read_image_name(self, label_file: Path) -> str:
        with contextlib.suppress(LabelFileError, ValueError):
            return self._read_root(label_file, retain=True).findtext("filename", "").strip()
        return ""

    def parse_file(self, label_file: Path, image: Path) -> ImageAnnotations:
        signature, root = get_stat_signature(label_file), self._read_root(label_file)
        elements = (element for element in root.iter("object") if not _has_flag(element, "deleted"))
        objects = [_parse_object(element, object_id) for object_id, element in enumerate(elements, 1)]
        size = root.findtext("size/width"), root.findtext("size/height")
        return ImageAnnotations(image, label_file, signature, objects, size)

    def read_samples(self, items: list[Path]) -> list[ImageAnnotations]:
        entries = list(super().read_samples(items))
        objects = [item for entry in entries for item in entry.objects]
        difficult = [item for item in objects if item["iscrowd"]]
        if 2 * len(difficult) > len(objects):  # the tool's checkbox was left on
            for item in difficult:
                item["iscrowd"] = 0
            return [entry._replace(signature=None) for entry in entries]
        if difficult:
            count = f"{len(difficult)} of {len(objects)}"
            self.data.notes.append(f"{count} objects are marked as difficult, so they are neither trained nor scored.")
        return entries

    def _read_root(self, label_file: Path, retain: bool = False) -> Element:
        try:
            root = ElementTree.fromstring(self.index.read_text(label_file, retain))
        except ElementTree.ParseError as error:
            raise ValueError(f"it is not valid XML: {error}") from error
        if root.tag != "annotation":
            raise ValueError(f"it holds <{root.tag}>, and a Pascal VOC file holds <annotation>")
        return root


def _has_flag(element: Element, tag: str) -> bool:
    return element.findtext(tag, "").strip().lower() in ("1", "true")


def _parse_object(element: Element, object_id: int) -> Annotation:
    def parse_number(parent: Element, tag: str) -> float:
        try:
            return float(parent.findtext(tag, ""))
        except ValueError:
            text = parent.findtext(tag)
            reason = f"no <{tag}>" if text is None else f"'{text}' as <{tag}>, and not a number such as 12.5"
            raise ValueError(f"object {object_id} has {reason}") from None

    if not (name := normalize_name(element.findtext("name", ""))):
        raise ValueError(f"object {object_id} has no name")
    annotation: Annotation = {"id": object_id, "label": name, "iscrowd": int(_has_flag(element, "difficult"))}
    if (polygon := element.find("polygon")) is not None:  # LabelMe's <pt> elements, or Roboflow's <x1>, <y1>, ...
        points = [parse_number(point, axis) for point in polygon.findall("pt") for axis in "xy"]
        count = sum(child.tag.startswith("x") for child in polygon)
        if points := points or [parse_number(polygon, f"{axis}{i + 1}") for i in range(count) for axis in "xy"]:
            annotation |= {"segmentation": [points], "bbox": compute_bounds([points])}
    if (box := element.find("bndbox")) is not None:
        left, top, right, bottom = [parse_number(box, tag) for tag in ("xmin", "ymin", "xmax", "ymax")]
        annotation["bbox"] = [left, top, round(right - left, 9), round(bottom - top, 9)]
    if "bbox" not in annotation:
        raise ValueError(f"object {object_id} has no <bndbox>")
    attributes = element.find("attributes")  # from CVAT
    if attributes is not None and (rotation := attributes.find("attribute[name='rotation']")) is not None:
        annotation["rotation"] = parse_number(rotation, "value")
    return annotation
