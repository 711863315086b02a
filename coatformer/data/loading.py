"""Reading a data directory into a validated `DataSet`. Nothing here writes to the directory."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..errors import UsageError, format_list
from .description import DataSet, Labels, Pixels, ReadOptions, Task, count_classes
from .file_index import FileIndex
from .formats import FORMATS
from .formats.base import Format
from .formats.class_directories import ClassDirectories
from .formats.classification import ClassificationFormat
from .formats.unlabeled import list_input_images, read_unlabeled_images
from .listing import list_files
from .shared_classes import keep_classes
from .split import (
    SplitRecord,
    record_inherited_images,
    select_evaluation_samples,
    select_training_samples,
    split_data_set,
    was_split_for,
)
from .unread_files import describe_files, describe_unread_files, find_label_like_files, find_split_files


def read_data_set(
    root: Path | str,
    task: Task | None = None,
    ignore_index: int | None = None,
    pixels: Pixels | None = None,
    split: SplitRecord | None = None,
    labels: Labels | None = None,
    *,
    label_source: str | None = None,
    unlabeled_images: str | None = None,
    ancestors: Sequence[SplitRecord] = (),
) -> DataSet:
    """Read a directory for training, and generate a validation split if it has none.

    A resumed run passes its original `pixels`, `split` and `labels`, and gets them back if the directory is unchanged,
    even if the run began with an earlier release. `ReadOptions` describes `label_source` and `unlabeled_images`, which
    default to the values recorded in `split`. `ancestors` are the split records of the models that a new run learns
    from, whose training images are not validated on.

    Errors in single files are collected in the result's `problems`. A directory that cannot be interpreted, or that
    has no labels for `task`, raises `UsageError`.
    """
    data = DataSet(_resolve_root(root), task or "classification", Labels([], ignore=ignore_index))
    data.pixels, data.has_given_pixels = pixels or Pixels(), pixels is not None
    data.options = _merge_options(split, label_source, unlabeled_images)
    if labels and task == "segmentation" and ignore_index in (None, labels.ignore):
        data.labels, data.has_given_labels = labels, True
    _read_labels(data, task, requires_source=label_source is not None)
    if data.split:  # distillation has held out its own images
        record_inherited_images(data, ancestors)
    else:
        split_data_set(data, split, ancestors)
        _check_validation_classes(data)
        _check_validation_labels(data)
        _note_absent_classes(data)
    if split and data.split and all(split.get(key) == data.split[key] for key in ("fingerprint", "held_out")):
        data.split = split
    elif data.split and data.options != ReadOptions():
        data.split["options"] = asdict(data.options)
    return data


def read_evaluation_set(
    root: Path | str,
    task: Task,
    labels: Labels,
    split: SplitRecord | None,
    pixels: Pixels | None = None,
    *,
    label_source: str | None = None,
    unlabeled_images: str | None = None,
    split_name: str | None = None,
) -> DataSet:
    """Read, as `val`, the images on which a model with these `labels` and this `split` record is evaluated.

    The model's training images are left out, unless `split_name` is "train". So are the classes that it lacks.
    """
    for evaluation_split in [split_name] if split_name else ["val", "test"]:
        data = DataSet(_resolve_root(root), task, labels, evaluation_split=evaluation_split, pixels=pixels or Pixels())
        data.has_given_pixels = data.has_given_labels = True
        data.options = _merge_options(split, label_source, unlabeled_images)
        _read_labels(data, task, requires_source=label_source is not None)
        if data.val or "test" not in data.unused_splits or was_split_for(data, split):
            break
    data.labels = labels
    data.refuse_problems()
    if split_name:
        _require_split(data, split)
    if split_name == "train":
        select_training_samples(data, split)
    else:
        select_evaluation_samples(data, split, lambda: list_input_paths(data.root))
    _check_validation_labels(data)
    keep_classes(data, labels.names)
    return data


def list_input_paths(root: Path | str) -> list[Path]:
    """List the images below a directory of any layout, without masks and recorded outputs."""
    data = DataSet(_resolve_root(root), "distillation")
    return list_input_images(FileIndex(data, list_files(data.root)))


def _resolve_root(root: Path | str) -> Path:
    if not (root := Path(root)).is_dir():
        reason = "is a broken link" if root.is_symlink() else "does not exist"
        raise UsageError(f"the data directory {root} {'is not a directory' if root.exists() else reason}")
    return root.resolve()


def _require_split(data: DataSet, split: SplitRecord | None) -> None:
    """Images in no split are training images, and a model that was trained on a directory has a validation split."""
    name = data.evaluation_split
    is_implied = {"train": "" in data.split_names, "val": was_split_for(data, split)}.get(name)
    if name not in data.split_names and not is_implied:
        present = format_list(filter(None, data.split_names)) or "no splits"
        raise UsageError(f"--split {name}: {data.root} has no labeled {name} split. It has {present}.")


def _merge_options(split: SplitRecord | None, label_source: str | None, unlabeled_images: str | None) -> ReadOptions:
    recorded = (split or {}).get("options", {})
    return ReadOptions(
        label_source or recorded.get("label_source"), unlabeled_images or recorded.get("unlabeled_images")
    )


def _read_labels(data: DataSet, task: Task | None, requires_source: bool) -> None:
    """With `requires_source`, `label_source` must match something. A recorded one may be for another directory."""
    index = FileIndex(data, list_files(data.root), task)
    if broken := index.find_broken_links():
        data.notes.append(f"Broken links: {data.format_paths(broken)}.")
    if not index.images:
        raise UsageError(" ".join([f"there are no images in {data.root}.", *data.notes, describe_unread_files(index)]))
    formats = [] if task == "distillation" else _detect_formats(index, task)
    if requires_source and not any(fmt.is_selected() for fmt in formats) and not index.match_source(index.files):
        raise UsageError(
            f"--label-source {data.options.label_source} is no file, directory or CSV column in {data.root}, and not "
            f"the name of a format that it has ({format_list(fmt.name for fmt in formats) or 'none'})"
        )
    chosen = _choose_format(index, formats, task) if formats else None
    data.task = chosen.task if chosen else "distillation"
    if data.labels.ignore is not None and data.task != "segmentation":
        raise UsageError(f"--ignore-index is for masks, and {data.task} reads none from {data.root}")
    if chosen:
        with index.encoding_cache:
            chosen.read()
        _report_unread_files(chosen, formats)
    else:
        read_unlabeled_images(index)


def _detect_formats(index: FileIndex, task: Task | None) -> list[Format]:
    """Return the formats that the directory has. Those for classification are tried only if they could be chosen."""
    formats = [format_class(index) for format_class in FORMATS]
    classifiers: list[Format] = [fmt for fmt in formats if isinstance(fmt, ClassificationFormat)]
    detected = [fmt for fmt in formats if fmt not in classifiers and fmt.detect()]
    seeks_source = index.data.options.label_source and not any(fmt.is_selected() for fmt in detected)
    if not detected or task == "classification" or (seeks_source and not task):
        if explicit := [fmt for fmt in classifiers if not isinstance(fmt, ClassDirectories) and fmt.detect()]:
            detected += explicit
        elif not detected or (index.has_class_directories and all(fmt.allows_class_directories for fmt in detected)):
            detected.append(ClassDirectories(index))
    return detected


def _choose_format(index: FileIndex, formats: list[Format], task: Task | None) -> Format:
    data = index.data
    if not (suitable := [fmt for fmt in formats if task in (None, fmt.task)]):
        needed = " or ".join(format_class.description for format_class in FORMATS if format_class.task == task)
        present = f"{formats[0].description} (for {formats[0].task})."
        if isinstance(formats[0], ClassDirectories):
            present = f"none in a supported layout. {describe_unread_files(index)}".strip()
        raise UsageError(f"{task} needs {needed}, but {data.root} has {present} See docs/own-data.md.")
    chosen, *others = [fmt for fmt in suitable if fmt.is_selected()] or suitable
    files = {*chosen.label_files, *chosen.other_files}
    if rivals := [fmt for fmt in others if fmt.task == chosen.task and files.isdisjoint(fmt.label_files)]:
        choices = (f"--label-source {fmt.name} for {fmt.describe_source()}" for fmt in (chosen, *rivals))
        data.add_ambiguity(f"there are {chosen.task} labels in several formats. Pass {', or '.join(choices)}.")
    elif unused := [f"{fmt.description} (for {fmt.task})" for fmt in formats if fmt is not chosen]:
        data.notes.append(f"The directory also has {format_list(unused)}, which are not used.")
    return chosen


def _report_unread_files(chosen: Format, formats: list[Format]) -> None:
    """Account for the images and the label-like files. The latter are an error if they may hold missing labels."""
    data, index = chosen.data, chosen.index
    unlabeled_images = chosen.report_images()
    for encoding, path in index.encodings.items():
        if not encoding.lower().startswith(("ascii", "utf", "none")):
            data.notes.append(
                f"{data.get_relative_name(path)} is read as {encoding}. If the names are garbled, save it as UTF-8."
            )
    read_paths = {path for fmt in formats for path in (*fmt.label_files, *fmt.other_files)}
    checks_splits = not (data.evaluation_split or data.problems or chosen.is_forced())
    if checks_splits and (split_files := find_split_files(index, read_paths)):
        data.add_ambiguity(
            f"These files assign training images to splits, and are not read: {data.format_paths(split_files)}. Move "
            "the images into 'train', 'val' and 'test' directories as they state, or pass --label-source "
            f"{chosen.get_source_name()} to ignore the files."
        )
    if data.problems or not (unread := find_label_like_files(index, read_paths, unlabeled_images)):
        return
    message = f"These files look like labels, and are not read: {describe_files(index, unread)}."
    if (unlabeled_images or isinstance(chosen, ClassDirectories)) and not chosen.is_selected():
        advice = f"Convert them to a supported format, or pass --label-source {chosen.name} to ignore them."
        data.add_ambiguity(f"{message} {advice}")
    else:
        data.notes.append(message)


def _note_absent_classes(data: DataSet) -> None:
    train, val = count_classes(data.train), count_classes(data.val)
    for present, absent, split_name in ((train, val, "validation"), (val, train, "training")):
        if not data.problems and (names := [name for name in data.labels.names if present[name] and not absent[name]]):
            data.notes.append(f"These classes have no {split_name} images: {format_list(names)}.")


def _check_validation_classes(data: DataSet) -> None:
    for name in sorted(count_classes(data.val).keys() - set(data.labels.names)):
        example = next(sample for sample in data.val if name in sample.classes)
        data.problems.append(
            f"the class '{name}' (as in {data.get_relative_name(example.path)}) has no training images"
        )


def _check_validation_labels(data: DataSet) -> None:
    if data.val and not data.problems and not count_classes(data.val):
        data.problems.append("nothing in the validation images is labeled. Label objects in more images.")
