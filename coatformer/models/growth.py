"""Initialize a larger CoAtFormer from a smaller one's weights, with the same outputs (Net2Net, Chen et al. 2016).

Channel i of the wider network is a copy of channel i mod c. Each weight that read a channel is split among its copies,
in random fractions that sum to 1, so the copies get different gradients and diverge. New blocks are appended to their
stage, and start as almost the identity.
"""

import re
from collections import Counter

import torch
from torch import Tensor, nn

from .attention import CompositeAttention
from .network import CoAtFormer

NEW_LAYER_SCALE = 1e-6
"""The layer scale of a new block. At 0, no other parameter of the block would get a gradient."""

_BLOCK_PATTERN = re.compile(r"stages\.(\d+)\.blocks\.\d+\.")
_WIDTH_KEY = "stem.second.conv.weight"


def infer_width_and_depths(state_dict: dict[str, Tensor]) -> tuple[int, tuple[int, ...]]:
    """The `width` and `depths` of the CoAtFormer with this state dict. The width is 0 for any other architecture."""
    block_counts = Counter(int(prefix.split(".")[1]) for prefix in _get_block_prefixes(state_dict))
    depths = tuple(block_counts[stage] for stage in range(max(block_counts, default=-1) + 1))
    return len(state_dict.get(_WIDTH_KEY, ())), depths


def can_grow(state_dict: dict[str, Tensor], network: nn.Module) -> bool:
    """Whether `network` is a CoAtFormer with the paper's attention, larger than `state_dict` and nowhere smaller."""
    if not isinstance(network, CoAtFormer):
        return False
    (width, depths), (target_width, target_depths) = map(infer_width_and_depths, (state_dict, network.state_dict()))
    if sum(isinstance(module, CompositeAttention) for module in network.modules()) != sum(target_depths):
        return False  # attention with heads would mix the copies
    sizes = list(zip((width, *depths), (target_width, *target_depths), strict=False))  # either may have been pruned
    return width > 0 and all(old <= new for old, new in sizes) and any(old < new for old, new in sizes)


def grow_state_dict(state_dict: dict[str, Tensor], network: CoAtFormer) -> dict[str, Tensor]:
    """`state_dict` at the size of `network`, whose current weights initialize the new blocks.

    A tensor whose shape differs in more than the width is returned unchanged, for the loader to reject or replace.
    """
    target, generator = network.state_dict(), torch.Generator().manual_seed(0)
    width, target_width = len(state_dict[_WIDTH_KEY]), len(target[_WIDTH_KEY])
    grown = dict(state_dict)
    for key in sorted(state_dict.keys() & target.keys()):
        value = state_dict[key]
        for axis, (old, new) in enumerate(zip(value.shape, target[key].shape, strict=False)):
            if old == new or old * target_width != new * width or _is_fixed_axis(key, axis):
                continue
            if key.endswith("esa.bound"):  # keeps mean(k · x²) and mean(k), although some channels have more copies
                source_indices = torch.arange(new, device=value.device) % old
                value = (value * new / (old * source_indices.bincount()))[source_indices]
            elif axis == 1 or key.endswith("esa.global_token"):
                # The inputs of these two layers are concatenations, and each chunk grows separately.
                chunk_count = {"merge": 2, "fc": new // network.num_features}.get(key.split(".")[-2], 1)
                chunks = value.chunk(chunk_count, axis)
                value = torch.cat([_split_weight(chunk, axis, new // chunk_count, generator) for chunk in chunks], axis)
            else:
                value = value[torch.arange(new, device=value.device) % old]
        grown[key] = value

    new_block_prefixes = tuple(_get_block_prefixes(target) - _get_block_prefixes(state_dict))
    for key in (key for key in target if key.startswith(new_block_prefixes)):
        grown[key] = torch.full_like(target[key], NEW_LAYER_SCALE) if key.endswith(".scale") else target[key]
    return grown


def _get_block_prefixes(state_dict: dict[str, Tensor]) -> set[str]:
    return {match[0] for key in state_dict if (match := _BLOCK_PATTERN.match(key))}


def _is_fixed_axis(key: str, axis: int) -> bool:
    """Input channels and classes do not grow, and neither does the class token, whose attention has heads."""
    if key.startswith("head."):
        return (key, axis) != ("head.fc.weight", 1)
    return (key, axis) == ("stem.first.conv.weight", 1)


def _split_weight(weight: Tensor, axis: int, size: int, generator: torch.Generator) -> Tensor:
    """Each element gets its own fractions. With one fraction per column, Adam would update all copies equally."""
    source_indices = torch.arange(size, device=weight.device) % weight.shape[axis]
    copies = weight.index_select(axis, source_indices)
    fractions = torch.rand(copies.shape, generator=generator, device="cpu").add_(0.5).to(weight)
    totals = torch.zeros_like(weight).index_add_(axis, source_indices, fractions)
    return copies * fractions / totals.index_select(axis, source_indices)
