"""Build a timm network from a name and keyword arguments."""

from typing import Any

import timm

from ..errors import UsageError, format_suggestion
from ..models.blocks import CHOICES

_TRAINING_KEYS = {"frozen_stages", "norm_eval", "with_cp", "drop_path_rate", "drop_rate", "init_cfg", "pretrained"}


def create_network(model_name: str, **kwargs: Any) -> Any:
    """`timm.create_model`, with errors that a config's author can act on."""
    if not timm.is_model(model_name):
        raise UsageError(f"{model_name} is not a timm model.{format_suggestion(model_name, timm.list_models())}")
    for name in CHOICES.keys() & kwargs.keys():
        if kwargs[name] is None:  # timm would drop it, and build the default
            raise UsageError(f"{name} must be one of {CHOICES[name]}, not None")
    try:
        return timm.create_model(model_name, **kwargs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot build {model_name} with {kwargs}: {error}") from error


def get_network_kwargs(backbone: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a config's `backbone` that affect what it computes in evaluation mode."""
    excluded_keys = {"type", "_scope_", "model_name", *_TRAINING_KEYS}
    kwargs = {key: value for key, value in backbone.items() if key not in excluded_keys}
    if "in_channels" in kwargs:
        kwargs["in_chans"] = kwargs.pop("in_channels")
    norm_cfg = kwargs.get("norm_cfg") or {}
    is_batch_norm = norm_cfg.get("type") in ("BN", "BN2d", "SyncBN") and "eps" not in norm_cfg
    if is_batch_norm and backbone.get("model_name", "coatformer").startswith("coatformer"):  # its own layers
        del kwargs["norm_cfg"]
    return {key: value for key, value in kwargs.items() if value or key not in ("norm_cfg", "act_cfg")}


def validate_global_pool(kwargs: dict[str, Any]) -> None:
    if kwargs.get("global_pool") == "token":
        raise UsageError(
            "global_pool='token' is for classifiers. This model reads the backbone's maps, and not its head."
        )


def has_fixed_size(model_name: str) -> bool:
    return timm.is_model(model_name) and bool(timm.get_pretrained_cfg_value(model_name, "fixed_input_size"))
