"""One backbone adapter for MMDetection and MMSegmentation."""

import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from mmcv.cnn import build_activation_layer, build_norm_layer
from mmengine.logging import print_log
from mmengine.model import BaseModule, PretrainedInit, initialize
from mmengine.registry import MODELS
from timm.layers import LayerNorm2d
from timm.models import group_parameters
from torch import Tensor, nn

from ..errors import UsageError
from ..weights.checkpoints import extract_backbone, strip_prefix
from ..weights.network import create_network, has_fixed_size, validate_global_pool
from ..weights.store import StoredModel, open_model
from ..weights.strict import adapt_state_dict, load_state_dict_strictly

STRIDES = (4, 8, 16, 32)
CLASS_TOKEN_PREFIX = "head.global_pool."


@MODELS.register_module()
class CoAtFormerBackbone(BaseModule):
    """The four stages of a CoAtFormer, or of another timm model, each through a LayerNorm of its own.

    Args:
        model_name: the timm name.
        out_indices: the stages to return, from 0 (stride 4) to 3 (stride 32). Later ones are pruned.
        frozen_stages: -1 trains everything, 0 freezes the stem, and k the stem and the first k stages.
        norm_eval: freeze BatchNorm's running statistics. For pretrained weights only.
        with_cp: gradient checkpointing.
        init_cfg: one or a list of MMEngine's initializers. With `dict(type="Pretrained", checkpoint=MODEL)` the weights
            must fit exactly, or be those of a smaller variant.
        pretrained: a MODEL to load, as MMSegmentation passes its `model.pretrained`, or True for timm's weights.
        in_channels: timm's `in_chans`.
        norm_cfg: timm's `norm_layer`, as an MMCV config.
        act_cfg: timm's `act_layer`, as an MMCV config.
        model_kwargs: for `timm.create_model`, such as `drop_path_rate`.
    """

    def __init__(
        self,
        model_name: str = "coatformer_t",
        out_indices: Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
        pretrained: str | os.PathLike | bool | None = None,
        in_channels: int | None = None,
        norm_cfg: dict[str, Any] | None = None,
        act_cfg: dict[str, Any] | None = None,
        **model_kwargs: Any,
    ) -> None:
        super().__init__(_merge_pretrained(init_cfg, pretrained))
        if not out_indices or list(out_indices) != sorted(set(out_indices) & {0, 1, 2, 3}):
            raise UsageError(f"out_indices must be increasing stage indices from 0 to 3, not {out_indices}")
        if not all(isinstance(cfg or {}, dict) for cfg in (norm_cfg, act_cfg)):
            raise UsageError(f"norm_cfg and act_cfg must be dicts with a type, not {norm_cfg!r} and {act_cfg!r}")
        validate_global_pool(model_kwargs)
        if has_fixed_size(model_name):
            model_kwargs.setdefault("strict_img_size", False)  # Swin's switch for images of any size
        if in_channels is not None and model_kwargs.setdefault("in_chans", in_channels) != in_channels:
            raise UsageError(f"in_channels={in_channels} contradicts in_chans={model_kwargs['in_chans']}")
        if norm_cfg:
            model_kwargs["norm_layer"] = partial(_build_norm, norm_cfg=norm_cfg)
        if act_cfg:
            model_kwargs["act_layer"] = partial(_build_activation, act_cfg=act_cfg)
        if pretrained is True:
            model_kwargs["pretrained"] = True
        self.net = create_network(model_name, **model_kwargs)
        self.net.has_loaded_weights = pretrained is True
        self.net.register_load_state_dict_pre_hook(_record_load)
        self.frozen_stages, self.norm_eval = frozen_stages, norm_eval
        self._has_frozen_norm_parameters = not (norm_cfg or {}).get("requires_grad", True)

        stages = _find_stages(self.net, model_name, model_kwargs.get("output_stride"))
        self.out_channels = [self.net.feature_info[stages[i]]["num_chs"] for i in out_indices]
        self._unpruned_keys = set(self.net.state_dict())
        self._feature_indices = self.net.prune_intermediate_layers(
            [stages[i] for i in out_indices], prune_norm=True, prune_head=True
        )
        self.norms = nn.ModuleDict(
            {str(i): LayerNorm2d(channels) for i, channels in zip(out_indices, self.out_channels, strict=True)}
        )

        if with_cp:
            self.net.set_grad_checkpointing()
        if frozen_stages >= 0:
            for layer, parameters in group_parameters(self.net, self.net.group_matcher(coarse=True), True).items():
                for parameter in parameters if layer <= frozen_stages else ():
                    parameter.requires_grad_(False)
        self.train()

    def init_weights(self) -> None:
        """Apply `init_cfg`. Without one nothing is reinitialized, so weights that were loaded earlier stay."""
        if self.is_init:
            return
        initializers, checkpoint_cfg = _split_init_cfg(self.init_cfg)
        if not self.net.has_loaded_weights:
            initialize(self, initializers)
        if checkpoint_cfg:
            stored = open_model(checkpoint_cfg["checkpoint"])
            if prefix := checkpoint_cfg.get("prefix"):
                stored.state_dict = strip_prefix(stored.state_dict, prefix.rstrip(".") + ".")
            print_log(self.load_stored_model(stored), "current")
        elif self._freezes_random_weights():
            print_log(f"{self._describe_freezing()}, unless a checkpoint is loaded before training.", "current")
        self._is_init = True

    def load_stored_model(self, stored: StoredModel) -> str:
        """Load the backbone's weights from a stored model of any task, and return a line for the log."""
        network_state, growth_note = adapt_state_dict(stored, self.net)
        # Output norms are specific to the heads that were trained with them, which a grown backbone does not keep.
        stored_norms = {} if growth_note else extract_backbone(stored.state_dict)[1]
        norm_keys = self.norms.state_dict().keys()
        state_dict = {f"net.{key}": value for key, value in network_state.items()}
        state_dict |= {f"norms.{key}": value for key, value in stored_norms.items() if key in norm_keys}
        allowed_missing_keys = [f"norms.{key}" for key in norm_keys if key not in stored_norms]
        allowed_unexpected_keys = {
            f"net.{key}" for key in network_state if key in self._unpruned_keys or key.startswith(CLASS_TOKEN_PREFIX)
        }
        return (
            load_state_dict_strictly(self, state_dict, stored.source, allowed_missing_keys, allowed_unexpected_keys)
            + growth_note
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.training and self._freezes_random_weights():  # only now is it certain: `load_from` loads late
            advice = "Set init_cfg=dict(type='Pretrained', checkpoint=...) and call init_weights()."
            warnings.warn(f"{self._describe_freezing()}. {advice}", stacklevel=1)
        feature_maps = self.net.forward_intermediates(x, indices=self._feature_indices, intermediates_only=True)
        return tuple(norm(feature_map) for norm, feature_map in zip(self.norms.values(), feature_maps, strict=True))

    def train(self, mode: bool = True) -> "CoAtFormerBackbone":
        super().train(mode)
        # An iteration-based loop calls this in every step, and the search below takes time quadratic in the nesting.
        if not mode or (not self.norm_eval and all(parameter.requires_grad for parameter in self.net.parameters())):
            return self
        for module in self.net.modules():
            is_frozen = {parameter.requires_grad for parameter in module.parameters()} == {False}
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                # As in MMDetection, `requires_grad=False` in `norm_cfg` does not freeze the running statistics.
                is_frozen = self.norm_eval or (is_frozen and not self._has_frozen_norm_parameters)
            if is_frozen:
                module.eval()
        return self

    def _freezes_random_weights(self) -> bool:
        return (self.frozen_stages >= 0 or self.norm_eval) and not self.net.has_loaded_weights

    def _describe_freezing(self) -> str:
        return f"The backbone has frozen_stages={self.frozen_stages} and norm_eval={self.norm_eval} on random weights"


def _record_load(network: Any, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    network.has_loaded_weights |= any(key.startswith(prefix) for key in state_dict)


def _find_stages(network: nn.Module, model_name: str, output_stride: int | None) -> list[int]:
    """The index in `network.feature_info` of each of the four stages."""
    reductions = [feature["reduction"] for feature in getattr(network, "feature_info", [])]
    strides = [min(stride, output_stride or 32) for stride in STRIDES]
    indices = [index for index, reduction in enumerate(reductions) if reduction in strides]
    if output_stride is None:  # the last feature map of each stride
        indices = list({reductions[index]: index for index in indices}.values())
    if [reductions[index] for index in indices] != strides or not hasattr(network, "prune_intermediate_layers"):
        raise UsageError(f"{model_name} cannot be this backbone: it has no feature maps at strides {tuple(strides)}")
    return indices


def _split_init_cfg(init_cfg: Any) -> tuple[list[dict[str, Any]], dict[str, Any] | None]:
    """The random initializers in `init_cfg`, and its `Pretrained` entry if it has one."""
    entries = list(init_cfg) if isinstance(init_cfg, list | tuple) else [init_cfg] if init_cfg else []
    if not all(isinstance(entry, dict) and "type" in entry for entry in entries):
        raise UsageError(f"The backbone's init_cfg must be a dict with a type, or a list of those, not {init_cfg!r}")
    checkpoint_cfgs = [entry for entry in entries if entry["type"] in ("Pretrained", PretrainedInit)]
    if len(checkpoint_cfgs) > 1 or not all(entry.get("checkpoint") for entry in checkpoint_cfgs):
        raise UsageError(f"The backbone's init_cfg must name exactly one checkpoint, not {checkpoint_cfgs}")
    return [entry for entry in entries if entry not in checkpoint_cfgs], next(iter(checkpoint_cfgs), None)


def _merge_pretrained(init_cfg: Any, pretrained: str | os.PathLike | bool | None) -> Any:
    """`init_cfg`, with a `Pretrained` entry for the checkpoint that `pretrained` names."""
    initializers, checkpoint_cfg = _split_init_cfg(init_cfg)
    if not pretrained or pretrained is True:
        return init_cfg
    if checkpoint_cfg is None:
        return [*initializers, {"type": "Pretrained", "checkpoint": str(pretrained)}]
    # A URL is inherited from a stock MMSegmentation config, where it names the weights of the replaced backbone.
    if "://" not in str(pretrained) and str(pretrained) != str(checkpoint_cfg["checkpoint"]):
        raise UsageError(
            f"pretrained={pretrained!r} contradicts the checkpoint {checkpoint_cfg['checkpoint']!r} in the "
            "backbone's init_cfg. Set one of them to None."
        )
    return init_cfg


def _build_norm(channels: int, norm_cfg: dict[str, Any], **factory_kwargs: Any) -> nn.Module:
    if norm_cfg.get("type") in ("LN", "LN2d"):  # MMCV's LN normalizes the last axis, which is the width here
        norm_cfg = {**norm_cfg, "type": LayerNorm2d}
    try:
        return build_norm_layer({**norm_cfg, **factory_kwargs}, channels)[1]
    except (KeyError, AssertionError) as error:
        raise ValueError(f"norm_cfg={norm_cfg} is invalid: {error}") from error


def _build_activation(act_cfg: dict[str, Any], **_: Any) -> nn.Module:
    try:
        return build_activation_layer(act_cfg)
    except KeyError as error:
        raise ValueError(f"act_cfg={act_cfg} is invalid: {error}") from error
