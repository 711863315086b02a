"""Reading tensors out of a checkpoint file, whichever program wrote it."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import UsageError

StateDict = dict[str, Tensor]

# Averaged weights come first. mmengine is the exception: it puts them in `state_dict`, and the raw ones in
# `ema_state_dict`.
_WRAPPER_KEYS = ("state_dict_ema", "model_ema", "ema", "state_dict", "model", "model_state_dict", "ema_state_dict")
_AVERAGING_COUNTERS = ("steps", "n_averaged")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load the file's content to the CPU. Only tensors and plain values are unpickled."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # timm's train.py stores its arguments. Leaving the context removes the class, even if the caller had added it.
        is_allowed = argparse.Namespace in torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([] if is_allowed else [argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is not a checkpoint of tensors and plain values. It was not opened, as that could run code."
        ) from error
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, SafetensorError) as error:
        raise UsageError(f"{path} is damaged, or is not a checkpoint: {str(error).partition('.')[0]}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds a {type(content).__name__}, not named weights")
    return content


def extract_state_dict(checkpoint: Mapping[str, Any]) -> tuple[StateDict, str]:
    """Return the weights without the prefixes of DDP, EMA and torch.compile, and the key that held them."""
    for wrapper_key in _WRAPPER_KEYS:
        if isinstance(checkpoint.get(wrapper_key), Mapping) and checkpoint[wrapper_key]:
            return extract_state_dict(checkpoint[wrapper_key])[0], wrapper_key
    state_dict = {
        re.sub(r"^(module\.)+", "", str(key).replace("_orig_mod.", "")): value
        for key, value in checkpoint.items()
        if isinstance(value, Tensor) and key not in _AVERAGING_COUNTERS
    }
    return state_dict, ""


def strip_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    return {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}


def extract_backbone(state_dict: StateDict) -> tuple[StateDict, StateDict]:
    """The timm network's weights, and those of the stage norms if `state_dict` is a detector's or a segmenter's."""
    state_dict = strip_prefix(state_dict, "backbone.") or state_dict
    if network := strip_prefix(state_dict, "net."):
        return network, strip_prefix(state_dict, "norms.")
    # `features_only=True` calls `stages.0` `stages_0`.
    return {re.sub(r"^stages_(\d)", r"stages.\1", key): value for key, value in state_dict.items()}, {}
