"""Resolution of an image name in a label file, which may be a path on the machine that exported the file."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from .description import DataSet
from .layout import Layout, count_common_prefix
from .listing import group_by_key, normalize_unicode


class ImageFinder:
    def __init__(self, data: DataSet, layout: Layout, images: list[Path]) -> None:
        self.data, self.layout = data, layout
        self.directory_names = {normalize_unicode(path.parent.name) for path in images}
        self.by_name = group_by_key((normalize_unicode(path.name).lower(), path) for path in images)
        # Every video has a frame 0001.jpg. Comparing all of them for each would take quadratic time.
        same_named = (path for paths in self.by_name.values() if len(paths) > 1 for path in paths)
        self.by_tail = group_by_key(
            (tail, path)
            for path in same_named
            for tail in _list_tails(normalize_unicode(data.get_relative_name(path)).split("/"))
        )
        self.suffixes = sorted({path.suffix.lower() for path in images})

    def resolve_names(self, names: dict[str, str], label_file: Path, split: str = "") -> Iterator[tuple[str, Path]]:
        """Yield the id and the path of each entry of `names` that matches exactly one image, and report the others."""
        data = self.data
        name_by_path: dict[Path, str] = {}
        for image_id, name in names.items():
            paths = self.find_images(name, label_file, split)
            if len(paths) != 1:
                reason = f"could be any of {data.format_paths(paths)}" if paths else "is missing"
                data.add_problem(label_file, f"the image {name} {reason}")
            elif name_by_path.setdefault(paths[0], name) != name:
                both = f"{name_by_path[paths[0]]} and {name}"
                data.add_problem(
                    label_file, f"one of the images {both} is missing: there is only {data.get_relative_name(paths[0])}"
                )
            else:
                yield image_id, paths[0]

    def find_images(self, name: str, label_file: Path, split: str = "") -> list[Path]:
        """Return the images that `name`, with or without its suffix, may refer to in `label_file`."""
        split = split or self.layout.get_file_split(label_file)
        return (
            self._find_best_matches(name, label_file, split)
            or self._find_best_matches(unquote(name), label_file, split)
            or [path for suffix in self.suffixes for path in self._find_best_matches(name + suffix, label_file, split)]
        )

    def _find_best_matches(self, file_name: str, label_file: Path, split: str) -> list[Path]:
        """Return the candidates with the longest matching path, and of those the nearest to `label_file`."""
        *directories, name = normalize_unicode(file_name).replace("\\", "/").split("/")
        by_tail = (self.by_tail[tail] for tail in _list_tails([*directories, name]) if tail in self.by_tail)
        groups = (*by_tail, self.by_name.get(name.lower(), []))
        candidates = next(filter(None, (self._filter_paths(g, directories, label_file, split) for g in groups)), [])
        if len(candidates) < 2:
            return candidates

        def rank_path(path: Path) -> tuple[int, int, bool, bool]:
            reversed_parts = normalize_unicode(path.as_posix()).split("/")[::-1]
            return (
                count_common_prefix([name, *directories[::-1]], reversed_parts),
                count_common_prefix(path.parts, label_file.parts),
                self.layout.get_split(path) == split,
                "image" in self.data.get_relative_name(path.parent).lower(),
            )

        best = max(map(rank_path, candidates))
        return [path for path in candidates if rank_path(path) == best]

    def _filter_paths(self, paths: list[Path], directories: list[str], label_file: Path, split: str) -> list[Path]:
        """A missing image must not resolve to a file of the same name in another directory or split."""
        if directories and directories[-1] in self.directory_names:
            paths = [path for path in paths if normalize_unicode(path.parent.name) == directories[-1]]
        if split and not self.layout.parse_split(*directories[-1:]):
            paths = [p for p in paths if self.layout.get_split(p) in (split, "") or p.parent == label_file.parent]
        return paths


def _list_tails(parts: list[str]) -> list[str]:
    """Return 'a/b/c' and 'b/c' for the parts a, b and c."""
    return ["/".join(parts[start:]) for start in range(len(parts) - 1)]
