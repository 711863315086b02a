"""Loading weights so that a mismatch is an error, never a model that is partly random."""

from collections.abc import Collection
from typing import Any

from timm.models import adapt_input_conv
from torch import nn

from ..errors import UsageError, format_list
from ..models import VARIANTS
from ..models.attention import OPTIONAL_KEY_SUFFIXES
from ..models.growth import can_grow, grow_state_dict, infer_width_and_depths
from .checkpoints import StateDict, extract_backbone
from .store import StoredModel


def load_state_dict_strictly(
    model: nn.Module,
    state_dict: StateDict,
    source: str,
    skipped_keys: Collection[str] = (),
    allowed_unexpected_keys: Collection[str] = (),
) -> str:
    """Load `state_dict` into `model`, and return a log message. After an error the model is unchanged.

    Args:
        source: where `state_dict` came from, for messages.
        skipped_keys: keys of `model` that keep their current values.
        allowed_unexpected_keys: keys that `state_dict` may have although `model` has not.
    """
    model_state_dict = {key: value for key, value in model.state_dict().items() if key not in skipped_keys}
    state_dict = {
        key: value
        for key, value in state_dict.items()
        if key not in skipped_keys and (key in model_state_dict or key not in allowed_unexpected_keys)
    }
    mismatches = {
        "of another shape": [
            f"{key} is {tuple(state_dict[key].shape)}, not {tuple(value.shape)}"
            for key, value in model_state_dict.items()
            if key in state_dict and state_dict[key].shape != value.shape
        ],
        "missing": [
            key for key in model_state_dict if key not in state_dict and not key.endswith(OPTIONAL_KEY_SUFFIXES)
        ],
        "unexpected": [key for key in state_dict if key not in model_state_dict],
    }
    if any(mismatches.values()):
        lines = [f"{len(keys)} {category}: {format_list(keys, 3)}" for category, keys in mismatches.items() if keys]
        raise UsageError("\n  ".join([f"the weights in {source} do not fit. Are they another variant's?", *lines]))
    model.load_state_dict(state_dict, strict=False)
    layers = dict.fromkeys(key.rpartition(".")[0] for key in skipped_keys)
    return f"Loaded {len(state_dict)} tensors from {source}." + (
        f" Starting anew: {format_list(layers, 8)}." if layers else ""
    )


def is_smaller_size(stored: StoredModel, network: nn.Module) -> bool:
    """Whether to grow `stored` into `network`.

    A bare checkpoint must be one of the variants. Nothing else tells a shallower network from one that lost a block.
    """
    state_dict = extract_backbone(stored.state_dict)[0]
    variants = [(variant["width"], variant["depths"]) for variant in VARIANTS.values()]
    return can_grow(state_dict, network) and (stored.spec is not None or infer_width_and_depths(state_dict) in variants)


def adapt_state_dict(stored: StoredModel, network: Any) -> tuple[StateDict, str]:
    """The timm network in `stored`, grown to `network` and with its input channels, and a sentence if it was grown."""
    state_dict, note = extract_backbone(stored.state_dict)[0], ""
    if is_smaller_size(stored, network):
        state_dict, note = (
            grow_state_dict(state_dict, network),
            " They are those of a smaller CoAtFormer, grown to this size.",
        )
    key = f"{getattr(network, 'pretrained_cfg', {}).get('first_conv')}.weight"
    weight = network.state_dict().get(key)
    is_rgb = key in state_dict and state_dict[key].shape[1:2] == (3,)
    if is_rgb and weight is not None and weight.ndim == 4 and weight.shape[1] != 3:
        state_dict = state_dict | {key: adapt_input_conv(weight.shape[1], state_dict[key])}
    return state_dict, note
