"""The base class of the formats that list each image's objects."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from .. import objects
from ..cache import Cache
from ..class_checks import check_name_variants, check_numbered_instances
from ..class_names import read_declared_names
from ..description import DataSet, Labels, Sample
from ..file_index import FileIndex
from ..inspection import inspect_images
from ..objects import Annotation
from .base import Format

KEYPOINTS = "keypoints, which are not trained (objects that have them keep their box)"
_MAX_NAMED_FILES = 20
_ANNOTATION_ERRORS = (KeyError, IndexError, TypeError, ValueError, OverflowError, OSError)


class ImageAnnotations(NamedTuple):
    """What a label file states about one image."""

    image: Path
    file: Path
    signature: str | None  # the file's `get_stat_signature`, from before it was read; None disables the cache
    objects: list[Annotation]  # unvalidated COCO annotations, with the class name under `label`
    size: tuple[Any, Any] = (None, None)
    size_may_ignore_exif: bool = False  # the tool draws on the upright image, but writes the stored size


Pairs = list[tuple[Sample, ImageAnnotations]]


class DetectionFormat(Format[ImageAnnotations]):
    task = "detection"
    box_convention: ClassVar[str] = "Boxes and polygons are in the image's pixels."

    def __init__(self, index: FileIndex) -> None:
        super().__init__(index)
        self.skipped_counts: Counter[str] = Counter()
        """What was left out of the labels, by description."""

    def get_class_ids(self, entries: list[ImageAnnotations]) -> dict[str, int]:
        """Return the id of each class name, in order, after the `entries` of both splits are read."""
        raise NotImplementedError

    def get_image(self, sample: ImageAnnotations) -> Path:
        return sample.image

    def get_declared_names(self) -> set[str]:
        """Return the names that the user has listed as classes."""
        return {name for names in read_declared_names(self.index).values() for name in names}

    def convert_to_pixels(self, annotation: Annotation, size: tuple[int, int]) -> Annotation:
        """Complete an annotation that depends on the image's verified `size`."""
        return annotation

    def read(self) -> None:
        data = self.data
        train, val = self.read_train_and_val()
        splits = [[(Sample(entry.image), entry) for entry in entries] for entries in (train, val)]
        data.train, data.val = ([sample for sample, _ in pairs] for pairs in splits)
        ids = self.get_class_ids(train + val)
        data.labels = Labels(list(ids), list(ids.values()))
        inspect_images(data)
        verified = _verify_sizes(data, splits[0] + splits[1])
        with Cache(data.root, "objects") as cache:
            for pairs in filter(None, splits):
                counts: Counter[str] = Counter()
                for sample, entry in pairs:
                    if id(sample) in verified:
                        for defect, count in self._add_objects(sample, entry, cache).items():
                            if defect in objects.SUSPECTED_ERRORS:
                                data.suspected_errors.setdefault(defect, []).append(sample.path)
                            else:
                                counts[defect] += count
                self._check_boxes(pairs, counts)
                self.skipped_counts += counts
        data.notes += [f"Left out {description}: {count}." for description, count in self.skipped_counts.items()]
        data.notes += [
            f"Check the labels of {data.format_paths(paths, _MAX_NAMED_FILES)}: {defect}."
            for defect, paths in data.suspected_errors.items()
        ]
        _unify_segmentations(data)
        if not data.evaluation_split:
            check_name_variants(data)
            check_numbered_instances(data, self.get_declared_names())
        samples = data.train + data.val
        if not data.problems and (empty := [sample.path for sample in samples if not sample.objects]):
            data.notes.append(
                f"{len(empty)} of {len(samples)} images have no objects, and count as background: "
                f"{data.format_paths(empty, 3)}. Remove those that are only not labeled yet."
            )

    def _add_objects(self, sample: Sample, entry: ImageAnnotations, cache: Cache) -> dict[str, int]:
        """Add the corrected objects to `sample`, and return the count of each defect."""
        key, signature = f"{entry.file} {sample.path}", entry.signature and entry.signature + sample.digest
        cached = cache.get(key, signature)
        corrections, counts = cached or (list[Annotation | None](), Counter[str]())
        converted = []
        for raw in entry.objects:
            try:
                converted.append(self.convert_to_pixels(raw, sample.size))
                if not cached:
                    corrections.append(objects.compute_corrections(converted[-1], sample.size, counts))
            except _ANNOTATION_ERRORS as error:
                reason = f"it has no {error}" if isinstance(error, KeyError) else error
                self.data.add_problem(entry.file, f"annotation {raw.get('id')} of {sample.path.name}: {reason}")
        if len(corrections) != len(entry.objects):
            return counts
        indices = [i for i, correction in enumerate(corrections) if correction is not None]
        valid = [objects.apply_corrections(converted[i], corrections[i] or {}) for i in indices]
        classes = [converted[i]["label"] for i in indices]
        duplicates = set() if cached else objects.find_duplicates(valid, classes, sample.size, counts)
        for position in duplicates:
            corrections[indices[position]] = None
            counts[objects.DUPLICATE] += 1
        if not cached:
            cache.put(key, signature, [corrections, counts])
        sample.objects = [item for position, item in enumerate(valid) if position not in duplicates]
        sample.classes = [name for position, name in enumerate(classes) if position not in duplicates]
        return counts

    def _check_boxes(self, pairs: Pairs, counts: Counter[str]) -> None:
        """Report a split whose boxes follow another convention, and remove the evidence of that from `counts`."""
        total = sum(len(entry.objects) for _, entry in pairs)
        mismatched, out_of_bounds = counts.pop(objects.MASK_MISMATCH, 0), counts.pop(objects.OUT_OF_BOUNDS, 0)
        like_corners = counts.pop(objects.LIKE_CORNERS, 0) > 0.9 * total
        has_corner_areas = counts.pop(objects.AREA_OF_CORNERS, 0) > total / 2
        if counts.pop(objects.LIKE_FRACTIONS, 0) > 0.9 * total:
            reason = "its boxes are fractions of the image, from 0 to 1"
        elif mismatched > total / 4:
            reason = f"the boxes of {mismatched} objects do not fit their masks"
        elif like_corners and out_of_bounds > max(1, total / 10):
            reason = f"its boxes look like [x1, y1, x2, y2], and {out_of_bounds} of {total} overrun their image"
        elif like_corners and has_corner_areas:
            reason = "by their areas, its boxes look like [x1, y1, x2, y2]"
        elif out_of_bounds > max(2, total / 3):
            reason = f"{out_of_bounds} of {total} boxes overrun their image"
        elif not self.data.problems and not any(sample.objects for sample, _ in pairs):
            reason = "it holds no objects of a pixel or more"
        else:
            return
        location = Path(os.path.commonpath(list({entry.file for _, entry in pairs})))
        advice = self.box_convention if total else "Label some: training and scoring need at least one."
        self.data.add_problem(location, f"{reason}. {advice}")


def _verify_sizes(data: DataSet, pairs: Pairs) -> set[int]:
    """Compare the stated sizes with those of the upright images. Return the `id` of each sample that passes."""
    readable = [(sample, entry, _get_stated_size(sample, entry)) for sample, entry in pairs if sample.digest]
    # A size that is the stored one says nothing against upright boxes, if only the upright image contains them.
    stored = [(s, e) for s, e, size in readable if s.orientation > 4 and size == _format_size(s.size[::-1])]
    stored = [(sample, entry) for sample, entry in stored if sample.size[0] != sample.size[1]]
    are_upright = all(_fit_inside(entry, sample.size) for sample, entry in stored) and any(
        entry.size_may_ignore_exif or not _fit_inside(entry, sample.size[::-1]) for sample, entry in stored
    )
    verified = {id(sample) for sample, _ in stored if are_upright}
    unconfirmed = [sample.path for sample, _ in stored if are_upright]
    for sample, entry, size in readable:
        if size == _format_size(sample.size):
            verified.add(id(sample))
            confirms_upright = any(entry.size) and sample.orientation > 4 and sample.size[0] != sample.size[1]
            if sample.orientation > 1 and entry.objects and not confirms_upright:
                unconfirmed.append(sample.path)
        elif id(sample) not in verified:
            cause = "before its EXIF rotation" if size == _format_size(sample.size[::-1]) else "at another size"
            claim = f"{data.get_relative_name(entry.file)} says {size}"
            data.add_problem(sample.path, f"it is {_format_size(sample.size)}, but {claim}. Was it labeled {cause}?")
    if unconfirmed:
        data.notes.append(
            f"EXIF rotates or mirrors {len(unconfirmed)} of the {len(readable)} images "
            f"({data.format_paths(unconfirmed, 3)}), and their boxes are taken as drawn on the upright image. If the "
            "contact sheet shows them misplaced, remove the images' orientation (exiftool -Orientation=)."
        )
    return verified


def _format_size(size: tuple[int, int]) -> str:
    return "{}×{}".format(*size)


def _get_stated_size(sample: Sample, entry: ImageAnnotations) -> str:
    """Format the size in the label file, with the image's own side for one that is missing, 0 or -1."""
    sides = [str(side or 0).strip().removesuffix(".0") for side in entry.size]
    pairs = zip(sides, sample.size, strict=True)
    return "×".join(str(actual) if side in ("0", "-1", "") else side for side, actual in pairs)


def _fit_inside(entry: ImageAnnotations, size: tuple[int, int]) -> bool:
    try:
        boxes = [item["bbox"] for item in entry.objects if item.get("bbox")]
        return all(x + w <= size[0] + 2 and y + h <= size[1] + 2 for x, y, w, h in boxes)
    except _ANNOTATION_ERRORS:
        return False


def _unify_segmentations(data: DataSet) -> None:
    """Give every object a segmentation, or none of them."""
    annotations = [item for sample in data.train + data.val for item in sample.objects]
    boxes = [item for item in annotations if "segmentation" not in item]
    data.has_outlines = 2 * len(boxes) <= len(annotations)
    if not data.has_outlines:
        data.notes.append(f"{len(boxes)} of {len(annotations)} objects have no mask, so only boxes are used.")
        for item in annotations:
            item.pop("segmentation", None)
    elif boxes:
        data.notes.append(f"{len(boxes)} of {len(annotations)} objects have no mask, and their box is used as one.")
        for item in boxes:
            item["segmentation"] = objects.box_to_polygons(item["bbox"])
