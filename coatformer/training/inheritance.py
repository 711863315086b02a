"""The class order, class ids and input size that a run inherits from the model of its initial weights."""

import itertools
from dataclasses import replace

from ..data.description import DataSet, Labels
from ..errors import format_list
from ..weights.spec import ModelSpec


def is_continuation(spec: ModelSpec, dataset: DataSet) -> bool:
    """Whether a run on `dataset` continues the model of `spec`, rather than using it as pretrained weights.

    That requires a model trained by this package for the same task, and a dataset with at least half of its classes.
    Unrelated segmentation datasets share a background class, so a segmenter needs two shared classes.
    """
    shared_count = len(set(spec.labels.names) & set(dataset.labels.names))
    if shared_count < (2 if spec.task == "segmentation" else 1):
        return False
    return spec.task == dataset.task and bool(spec.origin.images) and 2 * shared_count >= len(spec.labels.names)


def merge_labels(labels: Labels, inherited: Labels) -> Labels:
    """Return the classes of `labels`: first those of `inherited`, in its order and with its ids, then the others.

    A color mask's values are not ids, and stay those of `labels`.
    """
    indices = {name: i for i, name in enumerate(labels.names)}
    shared_names = [name for name in inherited.names if name in indices]
    names = list(dict.fromkeys([*shared_names, *labels.names]))
    if labels.values is None:
        return replace(labels, names=names)
    dataset_ids, ids = dict(zip(labels.names, labels.values, strict=True)), {}
    if inherited.values and not (labels.colour_masks or inherited.colour_masks):
        pairs = zip(inherited.names, inherited.values, strict=True)
        ids = {name: value for name, value in pairs if name in indices and value != labels.ignore}
    taken_ids = set(ids.values())
    ids |= {name: value for name, value in dataset_ids.items() if name not in ids and value not in taken_ids}
    free_ids = itertools.filterfalse(set(ids.values()).__contains__, labels.values)
    ids |= {name: next(free_ids) for name in names if name not in ids}
    names[len(shared_names) :] = sorted(names[len(shared_names) :], key=ids.__getitem__)
    palette = labels.palette and [labels.palette[indices[name]] for name in names]
    values = [ids[name] for name in names]
    return replace(labels, names=names, values=values, palette=palette if max(values) < 256 else None)


def relabel_dataset(dataset: DataSet, labels: Labels) -> None:
    """Replace `dataset.labels` with `labels`, which has the same classes in another order or with other ids."""
    indices = {name: i for i, name in enumerate(dataset.labels.names)}
    for sample in dataset.train + dataset.val:
        if sample.mask and (file_values := sample.mask_values or dataset.labels.values):
            values: list[int | None] = [file_values[indices[name]] for name in labels.names]
            sample.mask_values = None if values == labels.values else values
    dataset.labels = labels


def describe_class_changes(labels: Labels, merged: Labels, inherited: Labels) -> list[str]:
    """`merged` is the result of `merge_labels(labels, inherited)`."""
    messages, names, inherited_names = [], set(merged.names), set(inherited.names)
    if merged != labels:
        messages.append("The classes keep the order and the ids that they have in the initial weights.")
    if added := [name for name in merged.names if name not in inherited_names]:
        messages.append(f"New classes: {format_list(added, 20)}.")
    if removed := [name for name in inherited.names if name not in names]:
        messages.append(f"The dataset lacks these classes, so the model loses them: {format_list(removed, 20)}.")
    return messages
