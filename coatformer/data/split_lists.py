"""Text files that list the images of a split."""

from collections.abc import Callable, Iterable
from pathlib import Path

from .file_index import FileIndex
from .layout import Layout, parse_split, split_words
from .listing import normalize_unicode


def read_voc_lists(
    index: FileIndex, task_directory: str, images: Iterable[Path], labeled_images: Iterable[Path], layout: Layout
) -> dict[str, list[Path]]:
    """Return the splits by the lists in VOC's `ImageSets/<task_directory>` or mmseg's `splits`, or {} without any."""
    lists = []
    for path in index.find_by_suffix(".txt"):
        directories = [name.lower() for name in layout.get_directories(path)]
        is_for_one_class = task_directory == "main" and len(split_words(path.stem)) > 1  # such as cat_train.txt
        is_voc_list = directories[-2:] == ["imagesets", task_directory] and not is_for_one_class
        if is_voc_list or directories[-1:] == ["splits"]:
            lists.append((parse_split(path.stem), path))
    by_key = {layout.get_key(path): path for path in images} if lists else {}

    def find_image(list_file: Path, line: str) -> Path | None:
        *directories, name = normalize_unicode(line).replace("\\", "/").split("/")
        depth = 1 if list_file.parent.name.lower() == "splits" else 2
        _, prefix = layout.parse_directories((*layout.get_directories(list_file)[:-depth], *directories))
        image = by_key.get((*prefix, name)) or by_key.get((*prefix, Path(name).stem))
        return image or next(
            (p for p in index.finder.find_images(line, list_file) if layout.get_key(p) in by_key), None
        )

    return read_split_lists(index, lists, labeled_images, find_image) if lists else {}


def read_split_lists(
    index: FileIndex,
    lists: list[tuple[str, Path]],
    labeled_images: Iterable[Path] = (),
    find_image: Callable[[Path, str], Path | None] | None = None,
) -> dict[str, list[Path]]:
    """Return the images of each split. Without a training list, that split has the unlisted `labeled_images`.

    `find_image(list_file, line)` resolves a line. By default, a line is an image's name or path.
    """

    def find_by_path(list_file: Path, line: str) -> Path | None:
        paths = index.finder.find_images(line, list_file)
        return paths[0] if len(paths) == 1 else None

    data = index.data
    splits: dict[str, dict[Path, None]] = {}
    for split, list_file in lists:
        index.metadata_files.add(list_file)
        images = splits.setdefault(split, {})
        lines = list(filter(None, map(str.strip, index.read_text(list_file).splitlines())))
        if not lines and split == "train" and not data.evaluation_split:
            data.add_problem(list_file, "it lists no images. List the training images in it, or remove it.")
        for line in lines:
            if image := (find_image or find_by_path)(list_file, line):
                images[image] = None
            elif split != "test":
                data.add_problem(list_file, f"the image {line} is missing")
    unnamed = splits.pop("", {})  # trainval.txt, or CVAT's default.txt
    if "train" not in splits:
        reserved = splits.get("val", {}) | ({} if unnamed else splits.get("test", {}))
        splits["train"] = {image: None for image in unnamed or labeled_images if image not in reserved}
    return {split: list(images) for split, images in splits.items()}
