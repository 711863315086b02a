"""The base class of the detection formats that have one label file per image, named after the image."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from ...errors import format_list
from ..class_names import read_declared_names
from ..file_index import LabelFileError
from ..layout import count_common_prefix
from ..listing import group_by_key, normalize_unicode
from .detection import DetectionFormat, ImageAnnotations

BACKGROUND, IGNORE = "_background_", "__ignore__"
# Label Studio prefixes a hash, and Notepad repeats the suffix.
_NAME_AFFIXES = re.compile(r"^[0-9a-f]{8}(-|__)|\.(txt|xml|json)$")


class PerImageFormat(DetectionFormat):
    """A format implements `detect`, which sets `label_files`, and `parse_file`. The items are image paths."""

    allows_class_directories = True
    omits_empty_files = False
    """Whether the format's convention is that an image without a label file has no objects."""

    def parse_file(self, label_file: Path, image: Path) -> ImageAnnotations:
        """Raise ValueError, with the reason, if `label_file` is invalid."""
        raise NotImplementedError

    def read_image_name(self, label_file: Path) -> str:
        """Return the image name that the file states, which is used if no image has the file's own name."""
        return ""

    def filter_by_image_names(self, paths: list[Path]) -> list[Path]:
        """Return the `paths` whose stem is an image's stem or name."""
        stems = {_normalize_stem(name) for path in self.images for name in (path.stem, path.name)} if paths else ()
        return [path for path in paths if _normalize_stem(path.stem) in stems]

    @cached_property
    def files_by_image(self) -> dict[Path, list[Path]]:
        data, layout = self.data, self.layout
        by_stem = group_by_key((_normalize_stem(name), path) for path in self.images for name in (path.stem, path.name))
        by_key = group_by_key((layout.get_key(path), path) for path in self.images)
        parallel = {file: by_key.get(layout.get_key(file), []) for file in self.label_files}
        matched = {path for images in parallel.values() for path in images}
        files_by_image: dict[Path, list[Path]] = {}
        orphans = []
        for file, images in parallel.items():
            if not images:  # any unmatched image of its name, unless it is in another split
                split, images = layout.get_split(file), by_stem.get(_normalize_stem(file.stem), [])
                if not images and (name := self.read_image_name(file)):
                    images = self.index.finder.find_images(name, file, split)
                images = [p for p in images if p not in matched and (not split or layout.get_split(p) in (split, ""))]
            if len(images := self._find_nearest_images(file, images)) > 1:
                data.add_problem(file, f"its image could be any of {data.format_paths(images)}. Rename the others.")
            elif images:
                files_by_image.setdefault(images[0], []).append(file)
            else:
                orphans.append(file)
        if orphans:
            (data.problems if len(orphans) > len(files_by_image) else data.notes).append(
                f"These {len(orphans)} label files have no image, and are not used: {data.format_paths(orphans)}."
            )
        return files_by_image

    def _find_nearest_images(self, label_file: Path, images: list[Path]) -> list[Path]:
        if len(images) < 2:
            return images
        ranks = [
            (
                label_file.stem in (path.stem, path.name),
                path.parent == label_file.parent,
                self.layout.get_role(path) in ("", "image"),
                count_common_prefix(path.parts, label_file.parts),
            )
            for path in images
        ]
        best = max(ranks)
        return [path for path, rank in zip(images, ranks, strict=True) if rank == best]

    def list_candidate_images(self) -> list[Path]:
        """Return the images of every directory in which an image has a label file."""
        directories = {image.parent for image in self.files_by_image}
        return [image for image in self.images if image.parent in directories]

    def list_splits(self) -> dict[str, list[Path]]:
        get_split, files = self.layout.get_split, self.files_by_image
        images = self.list_candidate_images() if self._includes_unlabeled() else [i for i in self.images if i in files]
        return group_by_key((get_split(image) or get_split(files.get(image, [image])[0]), image) for image in images)

    def read_samples(self, items: list[Path]) -> Iterable[ImageAnnotations]:
        data = self.data
        unlabeled = [image for image in items if image not in self.files_by_image]
        if self.omits_empty_files and 2 * len(unlabeled) > len(items) and not data.options.unlabeled_images:
            data.add_ambiguity(
                f"{len(unlabeled)} of {len(items)} images have no label file ({data.format_paths(unlabeled, 3)}). Pass "
                "--unlabeled-images skip if they are not labeled yet, or --unlabeled-images background if they have "
                "no objects."
            )
        for image in items:
            files = self.files_by_image.get(image, [])
            if len(files) == 1:
                try:
                    yield self.parse_file(files[0], image)
                except (LabelFileError, ValueError) as error:
                    if isinstance(error, LabelFileError) and error.path != files[0]:
                        raise  # about a file that all of them need, such as the class names
                    data.add_problem(files[0], getattr(error, "reason", str(error)))
            elif files:
                advice = "Keep one, or choose a directory with --label-source."
                data.add_problem(image, f"it has several label files: {data.format_paths(files)}. {advice}")
            elif self._includes_unlabeled():
                yield ImageAnnotations(image, image.parent, None, [])
            elif not data.options.unlabeled_images:
                data.add_problem(image, "it is listed in a split, but has no label file. See --unlabeled-images.")

    def report_images(self) -> list[Path]:
        """Also return the images that are used as background for lack of a label file."""
        samples = self.data.train + self.data.val
        return super().report_images() + [sample.path for sample in samples if sample.path not in self.files_by_image]

    def _includes_unlabeled(self) -> bool:
        choice = self.data.options.unlabeled_images
        return choice == "background" if choice else self.omits_empty_files

    def get_class_ids(self, entries: list[ImageAnnotations]) -> dict[str, int]:
        """Order the classes as a class-name file that has all of them does, or else by name."""
        used = {item["label"] for entry in entries for item in entry.objects}
        names = sorted(used)
        for path, declared in list(read_declared_names(self.index).items())[:1]:
            if missing := used - set(declared):
                self.data.notes.append(
                    f"Not used: {self.data.get_relative_name(path)}, which lacks {format_list(sorted(missing))}."
                )
            else:
                names = [name for name in dict.fromkeys(declared) if name in used or name not in (BACKGROUND, IGNORE)]
        return {name: i for i, name in enumerate(names, 1)}


def _normalize_stem(stem: str) -> str:
    """Ignore the case, as Windows and macOS do."""
    return _NAME_AFFIXES.sub("", normalize_unicode(stem).lower())
