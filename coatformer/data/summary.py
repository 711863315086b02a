"""Text summaries of a data set."""

from .description import DataSet, count_classes
from .masks import format_mask_value

# For each task, the heading of the class values and the unit of the counts.
_COLUMNS = {"classification": ("number", "images"), "detection": ("id", "objects"), "segmentation": ("value", "images")}


def format_summary_line(data: DataSet) -> str:
    kind = data.task + (" with masks" if data.has_outlines else " with boxes only" if data.task == "detection" else "")
    sizes = f"{len(data.train)} training and {len(data.val)} validation images"
    classes = f"{len(data.labels.names)} classes" if data.labels.names else "no labels"
    return f"{data.root}: {kind}, {classes}, {sizes}"


def format_class_table(data: DataSet) -> str:
    """Format the number of images or objects per class and split."""
    labels, train, val = data.labels, count_classes(data.train), count_classes(data.val)
    heading, unit = _COLUMNS.get(data.task, _COLUMNS["classification"])
    values = labels.values or range(len(labels.names))
    rows = [f"{heading:>8} {'train':>8} {'val':>8}  {unit} of"]
    for name, value in zip(labels.names, values, strict=True):
        rows.append(f"{format_mask_value(value, labels.colour_masks):>8} {train[name]:>8} {val[name]:>8}  {name}")
    return "\n".join(rows)
