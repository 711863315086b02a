"""COCO files, as COCO itself, Roboflow, CVAT, Label Studio and labelme write them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import UsageError, format_list
from ..file_index import JsonFile
from ..layout import assign_splits
from ..listing import group_by_key, normalize_unicode
from ..objects import Annotation
from ..split_columns import may_be_split_heading, parse_split_columns
from .detection import KEYPOINTS, DetectionFormat, ImageAnnotations
from .per_image import BACKGROUND, IGNORE

_FILE_NAME_WORDS = ("annotation", "instances", "coco", "result.json")


class Coco(DetectionFormat):
    """The items are `JsonFile`s. A split may have several, for different images."""

    name, description = "coco", "COCO annotations"
    box_convention = "In COCO a bbox is [x, y, width, height], and boxes and polygons are in the image's pixels."

    def detect(self) -> bool:
        index, self.class_ids = self.index, dict[str, int]()
        files = [file for file in index.json_files.values() if self._is_coco_file(file)]
        # Beside instance files, the keypoint files repeat some of their objects.
        keypoint_paths = [p for p in index.find_by_suffix(".json") if p.name.startswith("person_keypoints_")]
        if not files or (index.match_source(keypoint_paths) and not index.match_source(f.path for f in files)):
            files += filter(self._is_coco_file, map(index.read_json, keypoint_paths))
        self.select_label_files([file.path for file in files])
        self.exclude_prediction_files(has_other_labels=False)
        selected = set(self.label_files)
        self.files = [file for file in files if file.path in selected]
        for file in self.files:
            if file.error:
                raise UsageError(f"{file.path}: {file.error}")
        return bool(self.files)

    def _is_coco_file(self, file: JsonFile) -> bool:
        if not file.error:
            return isinstance(file.content.get("images"), list) and "annotations" in file.content
        has_coco_name = any(word in self.data.get_relative_name(file.path).lower() for word in _FILE_NAME_WORDS)
        return "shapes" not in file.content and (bool(file.content) or has_coco_name)

    def list_splits(self) -> dict[str, list[JsonFile]]:
        splits = assign_splits({file.path.stem for file in self.files})
        return group_by_key(
            pair
            for file in self.files
            for pair in self._divide_by_split(file, splits[file.path.stem] or self.layout.get_split(file.path))
        )

    def _divide_by_split(self, file: JsonFile, file_split: str) -> Iterator[tuple[str, JsonFile]]:
        """Yield each split and its part of `file`, whose images may have a field such as "split"."""
        with _translate_errors(file):
            images = file.content["images"]
            keys = sorted(filter(may_be_split_heading, {key for image in images for key in image}))
            columns = {key: [str(image.get(key, "")) for image in images] for key in keys}
            headings, splits = parse_split_columns(columns, file_split)
            self.report_ambiguous_splits(file.path, headings.values())
            if not splits:
                yield file_split, file
            for split, subset in group_by_key(zip(splits, images, strict=False)).items():
                other_ids = {str(image["id"]) for image in images} - {str(image["id"]) for image in subset}
                annotations = [item for item in file.content["annotations"] if str(item["image_id"]) not in other_ids]
                yield (
                    split or file_split,
                    file._replace(content=file.content | {"images": subset, "annotations": annotations}),
                )

    def list_images(self, items: list[JsonFile]) -> Iterator[Path]:
        for file in items:
            with _translate_errors(file):
                for entry in file.content["images"]:
                    yield from self.index.finder.find_images(entry["file_name"], file.path)

    def read_samples(self, items: list[JsonFile]) -> Iterable[ImageAnnotations]:
        self.report_merged_predictions({file.path: _has_scores(file) for file in items})
        defines_classes = not self.class_ids  # only the first split does
        entries: dict[Path, ImageAnnotations] = {}
        conflicts = []
        for file in items:
            with _translate_errors(file):
                if defines_classes:
                    self._add_classes(file)
                for entry in self._read_images(file):
                    first = entries.setdefault(entry.image, entry)
                    if not first.objects:
                        entries[entry.image] = entry
                    elif entry.objects and first is not entry and _summarize(first) != _summarize(entry):
                        conflicts.append((first.file, entry.file, entry.image))
        if conflicts:
            first_file, second_file, image = map(self.data.get_relative_name, conflicts[0])
            self.data.problems.append(
                f"{first_file} and {second_file} give different objects to {image}, and {len(conflicts)} images in all "
                "have such a conflict. Merge the files, or choose one with --label-source."
            )
        return [entry for entry in entries.values() if entry.objects or self.data.options.unlabeled_images != "skip"]

    def get_class_ids(self, entries: list[ImageAnnotations]) -> dict[str, int]:
        return self.class_ids

    def _add_classes(self, file: JsonFile) -> None:
        """Add the file's classes in the order of their ids. An id that an earlier file has taken is replaced."""
        categories = sorted(file.content["categories"], key=lambda category: int(category["id"]))
        used_ids = {str(annotation["category_id"]) for annotation in file.content["annotations"]}
        # Roboflow lists the parent of its classes as a category, and labelme the background.
        placeholders = {BACKGROUND, IGNORE}
        placeholders |= {c.get("supercategory") for c in categories if c.get("supercategory") != c["name"]}
        placeholders |= {name for name, count in Counter(c["name"] for c in categories).items() if count > 1}
        ids: dict[str, int] = {}
        for category in categories:
            name, class_id = _get_category_name(category), int(category["id"])
            if str(category["id"]) not in used_ids and category["name"] in placeholders:
                self.data.notes.append(f"Category {class_id}, '{name}', is a placeholder with no objects, not a class.")
            elif ids.setdefault(name, class_id) != class_id:
                self.data.notes.append(f"Categories {ids[name]} and {class_id} are both '{name}', and are one class.")
        taken = set(self.class_ids.values())
        for name, class_id in ids.items():
            if name not in self.class_ids:
                self.class_ids[name] = max(taken) + 1 if class_id in taken else class_id
                taken.add(self.class_ids[name])

    def _read_images(self, file: JsonFile) -> Iterator[ImageAnnotations]:
        data, content = self.data, file.content
        categories = _index_by_id(content["categories"], "categories", "name")
        names = {category_id: _get_category_name(category) for category_id, category in categories.items()}
        images = _index_by_id(content["images"], "images", "file_name")
        if not images:
            data.add_problem(file.path, "it lists no images")
        if false_crowd_count := _count_false_crowds(content["annotations"]):
            data.notes.append(
                f"{data.get_relative_name(file.path)} marks {false_crowd_count} ordinary objects as iscrowd, as CVAT "
                "does with every RLE mask. They are trained on and scored like any other."
            )

        annotations: dict[str, list[Annotation]] = defaultdict(list)
        for annotation in content["annotations"]:
            image_id, category_id = str(annotation["image_id"]), str(annotation["category_id"])
            if image_id not in images or category_id not in names:
                missing = f"image {image_id}" if image_id not in images else f"category {category_id}"
                data.add_problem(
                    file.path, f"annotation {annotation.get('id')} refers to {missing}, which is not listed"
                )
                continue
            annotation.update({"label": names[category_id]} | ({"iscrowd": 0} if false_crowd_count else {}))
            annotations[image_id].append(annotation)
            if annotation.get("keypoints"):
                self.skipped_counts[KEYPOINTS] += 1

        is_from_label_studio = file.path.name == "result.json" or "label studio" in str(content.get("info")).lower()
        file_names = {image_id: entry["file_name"] for image_id, entry in images.items()}
        resolved = self.index.finder.resolve_names(file_names, file.path)
        for path, ids in group_by_key((path, i) for i, path in resolved).items():  # an image may be listed twice
            size = images[ids[0]].get("width"), images[ids[0]].get("height")
            objects = [annotation for image_id in ids for annotation in annotations[image_id]]
            signature = file.signature and file.signature + ids[0]
            yield ImageAnnotations(path, file.path, signature, objects, size, is_from_label_studio)


@contextmanager
def _translate_errors(file: JsonFile) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{file.path} is not a valid COCO file: {cause}") from error


def _has_scores(file: JsonFile) -> bool:
    with _translate_errors(file):
        return any("score" in annotation for annotation in file.content["annotations"][:1])


def _summarize(entry: ImageAnnotations) -> list[str]:
    return sorted(str([item["label"], item.get("bbox"), item.get("segmentation") or None]) for item in entry.objects)


def _get_category_name(category: dict[str, Any]) -> str:
    if category["name"] is None or not str(category["name"]).strip():
        raise ValueError(f"category {category['id']} has no name. Give it one")
    return normalize_unicode(str(category["name"])).encode().decode()  # a lone surrogate raises a ValueError


def _index_by_id(entries: list[dict[str, Any]], section: str, name_key: str) -> dict[str, dict[str, Any]]:
    groups = group_by_key((str(entry["id"]), entry) for entry in entries)
    if shared := [f"{' and '.join(str(e[name_key]) for e in same)} have {i}" for i, same in groups.items() if same[1:]]:
        raise ValueError(f"{section} share an id, so their objects are ambiguous: {format_list(shared)}. Renumber them")
    return {entry_id: entry for entry_id, (entry,) in groups.items()}


def _count_false_crowds(annotations: list[Annotation]) -> int:
    """Count the crowds if they are really single objects. True crowds are rare, and only CVAT adds `attributes`."""
    crowds = [annotation for annotation in annotations if int(annotation.get("iscrowd") or 0)]
    are_false = 2 * len(crowds) > len(annotations) or any("attributes" in crowd for crowd in crowds)
    return len(crowds) if are_false else 0
