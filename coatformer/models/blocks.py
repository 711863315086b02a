"""The CoAtFormer block (section 3.2 of the paper), assembled from the layers that a `Design` names."""

from collections import OrderedDict
from dataclasses import dataclass, fields
from typing import Any

from timm.layers import Mlp
from torch import nn

from . import alternatives
from .attention import CompositeAttention
from .layers import EXPANSION, ConvEncoder, FeedForward, Residual

CHOICES: dict[str, tuple[Any, ...]] = {
    "attn_layout": ("parallel", "dca_first", "esa_first"),
    "attn_fusion": ("concat", "add", "weighted"),
    "channel_attn": ("dca", "cga", "none"),
    "spatial_attn": ("esa", "none"),
    "encoder": ("conv", "mbconv", "none"),
    "mixer": ("composite", "conv", "xcit"),
    "adaptive_dropout": (False, True),
}

_ATTENTION = ("attn_layout", "attn_fusion", "channel_attn", "spatial_attn")
_CHANNEL = {"dca": alternatives.ChannelBranch, "cga": alternatives.ChannelGroupAttention}
_FUSION: dict[str, Any] = {
    "concat": alternatives.Concatenated,
    "add": alternatives.Added,
    "weighted": alternatives.Weighted,
}


@dataclass(frozen=True)
class Design:
    """Which layers a block has. The defaults are the paper's model, and docs/ablations.md describes the others."""

    attn_layout: str = "parallel"
    attn_fusion: str = "concat"
    channel_attn: str = "dca"
    spatial_attn: str = "esa"
    encoder: str = "conv"
    mixer: str = "composite"
    adaptive_dropout: bool = False

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        if self.mixer != "composite":
            self._require_defaults("mixer", "replaces the composite attention", *_ATTENTION)
        if self.mixer == "conv":
            self._require_defaults("mixer", "leaves no FFN", "adaptive_dropout")
        if self.channel_attn == self.spatial_attn == "none":
            raise ValueError("channel_attn and spatial_attn are both 'none'. For no attention at all, use mixer='conv'")
        for branch in ("channel_attn", "spatial_attn"):
            if getattr(self, branch) == "none":
                self._require_defaults(branch, "leaves a single branch", "attn_layout", "attn_fusion")
        if self.attn_layout != "parallel":
            self._require_defaults("attn_layout", "leaves a single output", "attn_fusion")

    def get_overridden_fields(self, *names: str) -> list[str]:
        return [
            field.name for field in fields(self) if field.name in names and getattr(self, field.name) != field.default
        ]

    def _require_defaults(self, cause: str, effect: str, *names: str) -> None:
        for name in self.get_overridden_fields(*names):
            raise ValueError(
                f"{cause}={getattr(self, cause)!r} {effect}, so {name}={getattr(self, name)!r} cannot apply"
            )


class CoAtFormerBlock(nn.Sequential):
    """A conv encoder, then the composite attention block: local convolutions, attention and an FFN."""

    def __init__(self, dim: int, drop_path: float, design: Design, **factory_kwargs: Any) -> None:
        mlp = alternatives.StandoutMlp if design.adaptive_dropout else Mlp
        branches: dict[str, nn.Module] = {}
        if design.encoder == "conv":
            branches["encoder"] = ConvEncoder(dim, EXPANSION, **factory_kwargs)
        elif design.encoder == "mbconv":
            branches["encoder"] = alternatives.MBConv(dim, **factory_kwargs)
        if design.mixer == "composite":
            branches["local"] = ConvEncoder(dim, 1, **factory_kwargs)
            branches["attention"] = _create_attention(dim, design, **factory_kwargs)
            branches["ffn"] = FeedForward(dim, EXPANSION, mlp, **factory_kwargs)
        elif design.mixer == "conv":
            branches["mixer"] = ConvEncoder(dim, EXPANSION, **factory_kwargs)
        super().__init__(
            OrderedDict((name, Residual(branch, dim, drop_path, **factory_kwargs)) for name, branch in branches.items())
        )
        if design.mixer == "xcit":  # which has shortcuts of its own
            self.add_module("xcit", alternatives.XcitLayer(dim, drop_path, mlp, **factory_kwargs))


def _create_attention(dim: int, design: Design, **factory_kwargs: Any) -> nn.Module:
    if not design.get_overridden_fields(*_ATTENTION):
        return CompositeAttention(dim, **factory_kwargs)
    branches: list[nn.Module] = []
    if design.channel_attn != "none":
        branches.append(_CHANNEL[design.channel_attn](dim, **factory_kwargs))
    if design.spatial_attn != "none":
        branches.append(alternatives.SpatialBranch(dim, **factory_kwargs))
    if len(branches) == 2 and design.attn_layout == "parallel":
        mix = _FUSION[design.attn_fusion](*branches, dim, **factory_kwargs)
    else:
        ordered = reversed(branches) if design.attn_layout == "esa_first" else branches
        layers = OrderedDict(
            zip(("first", "second"), ordered, strict=False), merge=nn.Linear(dim, dim, **factory_kwargs)
        )
        mix = nn.Sequential(layers)
    return alternatives.OverPositions(mix, dim, **factory_kwargs)
