"""Restricting an evaluation set to the classes that it shares with a model."""

from collections.abc import Collection

from ..errors import format_list, pluralize
from .description import DataSet, count_classes


def keep_classes(data: DataSet, names: Collection[str]) -> None:
    """Remove the labels of all classes but `names` from `data.val`, and add a note.

    An image of another class is left out, an object is removed, and a pixel becomes unlabeled.
    """
    counts, kept_names = count_classes(data.val), set(names)
    if kept_names >= {*counts, *data.labels.names}:
        return
    removed = sorted(counts.keys() - kept_names)
    if removed and len(removed) == len(counts):
        data.problems.append(
            f"it shares no class with the model. It has {format_list(map(repr, removed))}, and the model has "
            f"{format_list(map(repr, names))}."
        )
    for sample in data.val:
        if sample.objects:
            sample.objects = [o for o, name in zip(sample.objects, sample.classes, strict=True) if name in kept_names]
        if sample.mask:
            pairs = zip(data.labels.names, sample.mask_values or data.labels.values or [], strict=True)
            sample.mask_values = [value if name in kept_names else None for name, value in pairs]
        sample.classes = [name for name in sample.classes if name in kept_names]
    if data.task == "classification":
        data.val = [sample for sample in data.val if sample.classes]
    amount = pluralize(sum(counts[name] for name in removed), "object" if data.task == "detection" else "image")
    amount = "their pixels" if data.task == "segmentation" else amount
    if removed:
        data.notes.append(f"Not scored, as a model lacks these classes: {format_list(removed, 20)} ({amount}).")
