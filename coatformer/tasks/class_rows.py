"""Rearranges the rows of a model's class-dependent layers for another list of classes."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowLayout:
    """A tensor's first dimension is (`group_count`, classes + further rows, `rows_per_class`).

    The groups are a dense head's anchors, a further row is the background's, and a box has four rows for each class.
    """

    group_count: int = 1
    rows_per_class: int = 1


def remap_class_rows(tensor: Tensor, layout: RowLayout, source_names: list[str], target_names: list[str]) -> Tensor:
    """Return `tensor`, whose rows are for `source_names`, with rows for `target_names`.

    A new class gets the mean of the rows, so its logit never exceeds the largest one. A lower bias would disturb
    a softmax less, but a short run would then never predict the class.
    """
    rows = tensor.unflatten(0, (layout.group_count, -1, layout.rows_per_class))
    source_indices = {name: i for i, name in enumerate(source_names)}
    indices = [*(source_indices.get(name, -1) for name in target_names), *range(len(source_names), rows.shape[1])]
    return torch.cat([rows, rows.mean(1, keepdim=True)], 1)[:, indices].flatten(0, 2)
