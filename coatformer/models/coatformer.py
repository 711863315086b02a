"""The variants (section 3.3 of the paper), registered with timm. timm names the family after this module."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.models import (
    FeatureListNet,
    PretrainedCfg,
    build_model_with_cfg,
    get_pretrained_cfg_value,
    list_pretrained,
    register_model,
    resolve_pretrained_cfg,
)
from torch import Tensor

from ..errors import format_list
from .attention import OPTIONAL_KEY_SUFFIXES
from .growth import can_grow, grow_state_dict
from .network import CoAtFormer, migrate_unbounded_state_dict, set_grad_checkpointing
from .packing import unpack
from .pretrained import GROWN_TAG, default_cfgs  # noqa: F401 (timm reads `default_cfgs` from this module)

VARIANTS: dict[str, dict[str, Any]] = {
    "coatformer_n": {"width": 32, "depths": (1, 2, 6, 1)},
    "coatformer_t": {"width": 64, "depths": (1, 3, 12, 1)},
    "coatformer_s": {"width": 80, "depths": (1, 3, 12, 1)},
    "coatformer_b": {"width": 96, "depths": (1, 6, 18, 1)},
    "coatformer_l": {"width": 128, "depths": (1, 10, 22, 1)},
}

_BACKBONE_PREFIX = "backbone.net."


class CoAtFormerFeatures(FeatureListNet):
    """The model for `features_only=True`. timm's own checkpointing would update the running statistics twice."""

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        set_grad_checkpointing(self, enable)


def _create_coatformer(
    variant: str,
    pretrained: bool,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    **kwargs: Any,
) -> CoAtFormer:
    if isinstance(pretrained_cfg, dict) and "format_version" in pretrained_cfg:
        pretrained_cfg, model_args = _extract_backbone_config(pretrained_cfg, VARIANTS[variant]["depths"])
        for key, keyword in (("norm_cfg", "norm_layer"), ("act_cfg", "act_layer")):
            if (layer_config := model_args.pop(key, None)) and keyword not in kwargs:
                raise ValueError(f"this backbone was trained with {key}={layer_config}. Pass that layer as {keyword}.")
        kwargs = model_args | kwargs
    kwargs = VARIANTS[variant] | kwargs
    cfg: Any = _resolve_config(variant, pretrained, pretrained_cfg, pretrained_cfg_overlay)
    if pretrained and not (cfg.has_weights or cfg.state_dict):
        raise RuntimeError(format_no_weights_message(f"{variant}.{cfg.tag}"))
    is_resized = VARIANTS[variant] != {"width": kwargs["width"], "depths": tuple(kwargs["depths"])}
    model: Any = build_model_with_cfg(
        CoAtFormer,
        variant,
        pretrained,
        pretrained_cfg=cfg,
        feature_cfg={
            "feature_cls": CoAtFormerFeatures,
            "out_indices": tuple(range(len(kwargs["depths"]))),
            "flatten_sequential": True,
        },
        pretrained_filter_fn=partial(_filter_checkpoint, may_grow=cfg.tag == GROWN_TAG and not is_resized),
        **kwargs,
    )
    if _is_bundled(cfg.file):
        del model.pretrained_cfg["file"]  # a pickled model would disclose the installation path
    if not isinstance(model, CoAtFormer):  # a feature extractor takes over the layers, but not the hook
        model.register_load_state_dict_pre_hook(migrate_unbounded_state_dict)
    for module in model.modules() if pretrained else ():
        module._is_hf_initialized = True  # otherwise transformers' TimmBackbone resets the loaded statistics
    return model


def _is_bundled(file: str | None) -> bool:
    return file is not None and Path(file).parent == Path(__file__).parent


def _resolve_config(
    variant: str, pretrained: bool, pretrained_cfg: Any, overlay: dict[str, Any] | None
) -> PretrainedCfg:
    """timm's resolution of the config, with two corrections for weights that are bundled in the package.

    timm prefers `file` to every remote source, so the bundled file is removed if the user names another source.
    The default tag is removed unless its weights are loaded, because model cards derive their terms from the tag.
    """
    cfg = resolve_pretrained_cfg(variant, pretrained_cfg, overlay)
    if not (cfg.has_weights or cfg.state_dict) and (name := f"{variant}.{cfg.tag}") in list_pretrained():
        cfg = replace(cfg, file=get_pretrained_cfg_value(name, "file"))  # a model's own config has no `file`
    if _is_bundled(cfg.file) and (cfg.url or cfg.hf_hub_id or cfg.state_dict):
        cfg = replace(cfg, file=None)
    has_explicit_tag = isinstance(pretrained_cfg, str) or cfg.source or "tag" in (overlay or {})
    if not has_explicit_tag and not (pretrained and _is_bundled(cfg.file)):
        cfg = replace(cfg, tag=None)
    return cfg


def _extract_backbone_config(config: dict[str, Any], depths: Sequence[int]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `pretrained_cfg` and the model arguments of the backbone of a stored detector or segmenter.

    Their `config.json` has no `pretrained_cfg`, so timm passes its whole content as `config`.
    """
    pretrained_cfg: dict[str, Any] = {key: config[key] for key in ("source", "file", "hf_hub_id") if key in config}
    pretrained_cfg |= {"num_classes": 0, "first_conv": "stem.first.conv", "classifier": "head.fc"}
    for key in config["preprocessing"].keys() & {"mean", "std"}:  # OpenMMLab's are for pixel values from 0 to 255
        pretrained_cfg[key] = tuple(value / 255 for value in config["preprocessing"][key])
    model_args = dict(config.get("model_args") or {})
    if out_indices := model_args.pop("out_indices", None):  # later stages were not stored
        model_args["depths"] = model_args.get("depths", depths)[: max(out_indices) + 1]
    return pretrained_cfg, model_args


def format_no_weights_message(name: str) -> str:
    variant = name.partition(".")[0]
    return (
        f"No pretrained weights exist for {name}. {variant} without a tag has some. To make others, run `coatformer "
        f"train distill_{variant} --data PHOTOS`, and load local-dir:RUN_FOLDER/model (see docs/weights.md)."
    )


def _filter_checkpoint(state_dict: dict[str, Tensor], model: CoAtFormer, may_grow: bool) -> dict[str, Tensor]:
    state_dict = unpack(state_dict)
    if backbone_keys := [key for key in state_dict if key.startswith(_BACKBONE_PREFIX)]:
        # A detector or segmenter has neither the final norm nor the head, so those keep their initial values.
        initial_values = {key: value for key, value in model.state_dict().items() if key.startswith(("norm.", "head."))}
        state_dict = initial_values | {key.removeprefix(_BACKBONE_PREFIX): state_dict[key] for key in backbone_keys}
    if may_grow and can_grow(state_dict, model):
        state_dict = grow_state_dict(state_dict, model)
    # If `num_classes` differs, timm loads with `strict=False`, and would leave any other missing layer random.
    unmatched_keys = state_dict.keys() ^ model.state_dict().keys()
    if keys := sorted(
        key for key in unmatched_keys if not key.startswith("head.") and not key.endswith(OPTIONAL_KEY_SUFFIXES)
    ):
        raise RuntimeError(
            f"The pretrained weights do not fit the model. Missing or unexpected keys: {format_list(keys, 3)}. "
            "Pass pretrained=False with keywords that change the architecture."
        )
    return state_dict


@register_model
def coatformer_n(pretrained: bool = False, **kwargs: Any) -> CoAtFormer:
    """Nano, for CPUs and small data. It is not in the paper."""
    return _create_coatformer("coatformer_n", pretrained, **kwargs)


@register_model
def coatformer_t(pretrained: bool = False, **kwargs: Any) -> CoAtFormer:
    """CoAtFormer-T."""
    return _create_coatformer("coatformer_t", pretrained, **kwargs)


@register_model
def coatformer_s(pretrained: bool = False, **kwargs: Any) -> CoAtFormer:
    """CoAtFormer-S."""
    return _create_coatformer("coatformer_s", pretrained, **kwargs)


@register_model
def coatformer_b(pretrained: bool = False, **kwargs: Any) -> CoAtFormer:
    """CoAtFormer-B."""
    return _create_coatformer("coatformer_b", pretrained, **kwargs)


@register_model
def coatformer_l(pretrained: bool = False, **kwargs: Any) -> CoAtFormer:
    """CoAtFormer-L."""
    return _create_coatformer("coatformer_l", pretrained, **kwargs)
