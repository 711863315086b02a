"""What a `ModelSpec` looks up in timm."""

import functools
import inspect
from typing import Any

from timm import create_model, get_pretrained_cfg, is_model
from timm.data import ImageNetInfo, infer_imagenet_subset

__all__ = ["CREATE_MODEL_KEYS", "get_imagenet_descriptions", "get_layer_settings", "is_model"]

CREATE_MODEL_KEYS = set(inspect.signature(create_model).parameters)
"""Through these a model's arguments could open a file or start a download."""


@functools.cache
def get_imagenet_descriptions(class_count: int) -> dict[str, str]:
    """Map each WordNet id of the ImageNet subset with `class_count` classes to its description, in class order."""
    if not (subset := infer_imagenet_subset({"num_classes": class_count})):
        return {}
    info = ImageNetInfo(subset)
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def get_layer_settings(architecture: str) -> dict[str, Any]:
    """Return the entries of `pretrained_cfg` that depend on the architecture alone."""
    pretrained_cfg = get_pretrained_cfg(architecture)
    return {key: getattr(pretrained_cfg, key) for key in ("first_conv", "classifier", "fixed_input_size")}
