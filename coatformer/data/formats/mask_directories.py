"""Images and masks in parallel directories, as mmseg, ADE20K, VOC, CamVid, KITTI, CVAT and FiftyOne lay them out."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ...errors import UsageError
from ..description import Sample
from ..layout import Key, Layout, split_words
from ..listing import group_by_key
from ..mask_files import contains_masks, get_image_number, strip_mask_suffix
from ..split_lists import read_voc_lists
from ..yaml_config import YamlConfig, read_config_splits, read_yaml_configs
from .segmentation import SegmentationFormat

_PREVIEW_WORDS = {"rgb", "color", "colour", "colors", "colours", "vis", "viz", "visualization", "overlay", "preview"}


class MaskDirectories(SegmentationFormat):
    name, description = "masks", "masks"

    def detect(self) -> bool:
        """Whether at least one image has a mask."""
        index, source = self.index, self.data.options.label_source or ""
        with contextlib.suppress(UsageError):  # an invalid YAML file is an error only if the masks are read
            source = source or max((config.masks_directory for config in self.configs.values()), default="")
        if selected := set(index.match_source(index.images, source)):
            self.layout = Layout(self.data.root, index.images, Path(source.replace("\\", "/")).name)
        by_role: dict[str, dict[Key, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in index.images:
            by_role[self.layout.get_role(path)][self.layout.get_key(path)].append(path)
        inputs, masks = by_role["image"] or by_role[""], by_role["label"]
        if not inputs:  # the word for masks is in the name of the whole export
            inputs, masks = masks, inputs
        if not masks:
            self._separate_adjacent_masks(inputs, masks)
        candidates = [(key, path) for key, paths in masks.items() for path in paths]
        self.other_files = {path for _, path in candidates} | {p for ps in by_role["auxiliary"].values() for p in ps}
        chosen = [(key, path) for key, path in candidates if path in selected]
        self.label_files = [path for _, path in chosen or candidates]
        self.inputs, self.masks = inputs, _pair_masks(inputs, chosen or candidates, by_number=bool(chosen))
        return bool(self.masks)

    @cached_property
    def configs(self) -> dict[Path, YamlConfig]:
        """The YAML files, except those that describe YOLO text files in the same data set."""
        configs = read_yaml_configs(self.index)
        stems = {path.stem for path in self.index.find_by_suffix(".txt")}
        has_text_labels = bool(configs) and any(path.stem in stems for path in self.index.images)
        return {path: config for path, config in configs.items() if config.masks_directory or not has_text_labels}

    def get_yaml_configs(self) -> dict[Path, YamlConfig]:
        return self.configs

    def _separate_adjacent_masks(self, inputs: dict[Key, list[Path]], masks: dict[Key, list[Path]]) -> None:
        """Move the masks that are beside their images, such as Roboflow's 1_mask.png, from `inputs` to `masks`."""
        index, self.allows_class_directories = self.index, bool(self.index.adjacent_masks)
        # In class directories, masks that only their content identifies do not make the default task segmentation.
        is_expected = index.requested_task == "segmentation" or not index.has_class_directories
        for key, paths in list(inputs.items()):
            is_named_mask = key[-1].lower().endswith(("_mask", "-mask"))
            if adjacent := [path for path in paths if is_named_mask or (is_expected and path in index.adjacent_masks)]:
                masks[key], inputs[key] = adjacent, [path for path in paths if path not in adjacent]
                if not inputs[key]:
                    del inputs[key]

    def list_splits(self) -> dict[str, list[Path]]:
        """Prefer a YAML file or lists to the directories, since the image directory may also serve other tasks."""
        images = [path for paths in self.inputs.values() for path in paths]
        labeled = (paths[0] for key, paths in self.inputs.items() if key in self.masks)
        return (
            read_config_splits(self.index, self.configs, images)
            or read_voc_lists(self.index, "segmentation", images, labeled, self.layout)
            or group_by_key((self.layout.get_split(path), path) for path in images)
        )

    def read_samples(self, items: list[Path]) -> Iterator[Sample]:
        data, competing = self.data, list[Path]()
        for key in dict.fromkeys(map(self.layout.get_key, items)):
            images, masks = self.inputs.get(key, []), self.masks.get(key, [])
            masks = [path for path in masks if not masks[1:] or not _is_preview(path.parent)] or masks  # as in KITTI
            if len({path.parent for path in masks}) > 1:
                competing += masks
            elif len(images) > 1 or len(masks) > 1:
                data.problems.append(f"{data.format_paths(images + masks)}: it is ambiguous which mask is whose")
            elif masks:
                yield Sample(images[0], mask=masks[0])
            elif images and data.options.unlabeled_images != "skip":
                data.add_problem(images[0], "it has no mask")
        if competing:
            data.problems.append(self._describe_competing_directories(competing))

    def read(self) -> None:
        super().read()
        if self.index.match_source(self.label_files) or any(c.masks_directory for c in self.configs.values()):
            return
        samples = self.data.train + self.data.val
        known = self.other_files.union(*self.inputs.values())
        numbers = {get_image_number(sample.path) for sample in samples}
        others = (path for path in self.index.images if path not in known)
        by_directory = group_by_key((path.parent, path) for path in others if get_image_number(path) in numbers)
        rivals = [
            paths[0] for parent, paths in by_directory.items() if not _is_preview(parent) and contains_masks(paths)
        ]
        if rivals:
            self.data.add_ambiguity(self._describe_competing_directories([*self.label_files[:1], *rivals]))

    def _describe_competing_directories(self, masks: list[Path]) -> str:
        names = self.data.format_paths(path.parent for path in masks)
        return f"there are masks of the same images in {names}. Pass the right directory's name as --label-source."


def _is_preview(directory: Path) -> bool:
    return not _PREVIEW_WORDS.isdisjoint(split_words(directory.name))


def _pair_masks(inputs: dict[Key, list[Path]], masks: list[tuple[Key, Path]], by_number: bool) -> dict[Key, list[Path]]:
    """Group `masks` by their image's key: by name, or with `by_number` also by a number that only one image has."""
    numbered = group_by_key(
        ((*key[:-1], get_image_number(paths[0])), key) for key, paths in inputs.items() if by_number
    )
    pairs = []
    for key, path in masks:
        same_number = numbered.get((*key[:-1], get_image_number(path)), [])
        candidates = [key, (*key[:-1], strip_mask_suffix(key[-1])), *(same_number if len(same_number) == 1 else ())]
        pairs += [(candidate, path) for candidate in candidates if candidate in inputs][:1]
    return group_by_key(pairs)
