"""Ultralytics' data.yaml, which gives the class names and the splits of YOLO labels and of masks."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..errors import UsageError
from .file_index import FileIndex, LabelFileError
from .layout import count_common_prefix, parse_split
from .listing import group_by_key, normalize_name, normalize_unicode
from .split_lists import read_split_lists

_MAX_DEPTH = 50
_NULL_VALUES = ("", "~", "null")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")


class YamlConfig(NamedTuple):
    """The validated values of a file. Other keys are dropped unvisited, since aliases can make them enormous."""

    names: dict[int, str]  # empty if the file has only `nc`
    class_count: int
    split_paths: dict[str, list[str]]
    has_keypoints: bool
    masks_directory: str


class _UniqueKeyLoader(yaml.CBaseLoader):
    """Every scalar is a string, so a class may be 'no' or '007'. PyYAML would keep the last value of a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in counts.items() if count > 1 and key != "<<"]:
            raise ValueError(f"the key '{repeated[0]}' occurs {counts[repeated[0]]} times in one mapping")
        return super().construct_mapping(node, deep)


def read_yaml_configs(index: FileIndex) -> dict[Path, YamlConfig]:
    """Read the YAML files that have `names` or `nc`. Those in one directory must agree, unless one is data.yaml."""
    paths = sorted(index.select_files(index.find_by_suffix(".yaml", ".yml")), key=lambda p: p.stem.lower() != "data")
    configs = {path: config for path in paths if (config := _read_config(index, path))}
    for siblings in group_by_key((path.parent, path) for path in configs).values():
        if siblings[0].stem.lower() != "data" and any(configs[path] != configs[siblings[0]] for path in siblings):
            raise UsageError(
                f"{index.data.root} has several YAML files of classes: {index.data.format_paths(siblings)}. "
                "Choose one with --label-source."
            )
    return configs


def _read_config(index: FileIndex, path: Path) -> YamlConfig | None:
    if not re.search(r"""\b(names|nc)["']? *:""", text := index.read_text(path, retain=True)):
        return None
    try:
        _check_depth(path, text)
        content = yaml.load(text, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise LabelFileError(path, f"it is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict) or not content.keys() & {"names", "nc"}:
        return None
    try:
        entries = content.get("names", [])
        pairs = enumerate(entries) if isinstance(entries, list) else entries.items()
        names = {int(class_id): normalize_name(name) for class_id, name in pairs}
        class_count = int(content.get("nc") or len(names))
    except (AttributeError, TypeError, ValueError):
        names, class_count = {}, 0
    if class_count < 1 or len(names) not in (0, class_count) or set(names.values()) & set(_NULL_VALUES):
        advice = "'names' must give each class a name, as in [cat, dog] or '0: cat', and 'nc' their count"
        raise LabelFileError(path, advice)
    split_paths = {key: _parse_paths(path, key, content[key]) for key in content if key in _SPLIT_KEYS}
    masks_directory = "".join(_parse_paths(path, "masks_dir", content.get("masks_dir", ""))[:1])
    return YamlConfig(names, class_count, split_paths, "kpt_shape" in content, masks_directory)


def _check_depth(path: Path, text: str) -> None:
    """The event parser is iterative. The loader is recursive, and deep nesting would overflow its stack."""
    depth = 0
    for event in yaml.parse(text, yaml.CBaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise LabelFileError(path, f"its lists or mappings are nested too deeply: the limit is {_MAX_DEPTH} levels")


def _parse_paths(path: Path, key: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in values):
        raise LabelFileError(path, f"'{key}' must be a path or a list of paths")
    return [text for text in dict.fromkeys(values) if text not in _NULL_VALUES]


def read_config_splits(index: FileIndex, configs: dict[Path, YamlConfig], images: list[Path]) -> dict[str, list[Path]]:
    """Return the `images` of each split in the outermost config, or {} if it does not locate them."""
    if not configs:
        return {}
    data, config_path = index.data, min(configs, key=lambda path: len(path.parts))
    directories = {ancestor for parent in {i.parent for i in images} for ancestor in (parent, *parent.parents)}
    lists = [path for path in index.find_by_suffix(".txt") if index.layout.get_role(path) != "label"]
    candidates = [path for path in (*directories, *lists) if path.is_relative_to(data.root)]
    splits: dict[str, list[Path]] = {}
    for key, texts in configs[config_path].split_paths.items():
        split = parse_split(key)
        for text in texts:
            if (path := _match_path_tail(index, text, candidates)) in directories:
                splits.setdefault(split, []).extend(image for image in images if path in image.parents)
            elif path:
                splits.setdefault(split, []).extend(read_split_lists(index, [(split, path)])[split])
            elif split != "test":
                data.notes.append(
                    f"{data.get_relative_name(config_path)} gives {text} for '{key}', which has no images."
                )
                return {}
    return splits if splits.get("train") else {}


def _match_path_tail(index: FileIndex, text: str, candidates: list[Path]) -> Path | None:
    """Return the one candidate that ends most like `text`, which may be another machine's path."""
    parts = [part for part in re.split(r"[/\\]", normalize_unicode(text).lower()) if part not in ("", ".", "..")]
    split = index.layout.parse_split(*parts[-2:])
    scores = {
        path: count_common_prefix(parts[::-1], normalize_unicode(path.as_posix()).lower().split("/")[::-1])
        for path in candidates
        if not split or index.layout.parse_split(*path.parts[-2:]) == split
    }
    longest = max([1, *scores.values()])
    best = [path for path, score in scores.items() if score == longest]
    return best[0] if len(best) == 1 else None
