"""Alternatives to the default layers: the paper's ablations (section 4.4), and related methods.

Shapes: b images, n positions, c channels. `blocks.py` assembles them.
"""

import math
from collections import OrderedDict
from typing import Any

import torch
from timm.layers import Mlp, SqueezeExcite
from timm.models import register_notrace_module
from timm.models.davit import ChannelAttentionV2
from timm.models.xcit import XCABlock
from torch import Tensor, nn

from .attention import DynamicChannelAttention, EfficientSpatialAttention
from .folded import fold_batch_norms
from .layers import EXPANSION, LAYER_SCALE, ConvNorm


def compute_head_count(dim: int) -> int:
    """Heads of 32 channels, or of the largest power of two below that which divides `dim`."""
    return dim // math.gcd(dim, 32)


class ChannelBranch(nn.Module):
    """DCA(z), (b, n, c) → (b, n, c)."""

    def __init__(self, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.dca = DynamicChannelAttention(dim, **factory_kwargs)

    def forward(self, z: Tensor) -> Tensor:
        return z * self.dca(z).unsqueeze(1)


class SpatialBranch(nn.Module):
    """ESA(z), (b, n, c) → (b, n, c)."""

    def __init__(self, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.esa = EfficientSpatialAttention(dim, **factory_kwargs)

    def forward(self, z: Tensor) -> Tensor:
        return self.esa(z)


class ChannelGroupAttention(ChannelAttentionV2):
    """DaViT's CGA (Ding et al. 2022): softmax(Qᵀ · K / √n) · Vᵀ within each group of channels, (b, n, c) → (b, n, c).

    DaViT's first version divides by the group's width instead, and overflows fp16 on a detector's maps.
    """

    def __init__(self, dim: int, **factory_kwargs: Any) -> None:
        super().__init__(dim, compute_head_count(dim), dynamic_scale=True, **factory_kwargs)


class Concatenated(nn.Module):
    """concat(channel(z), spatial(z)) · Wm."""

    def __init__(self, channel: nn.Module, spatial: nn.Module, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.channel, self.spatial = channel, spatial
        self.merge = nn.Linear(2 * dim, dim, **factory_kwargs)

    def forward(self, z: Tensor) -> Tensor:
        return self.merge(torch.cat([self.channel(z), self.spatial(z)], 2))


class Added(nn.Module):
    """channel(z) + spatial(z)."""

    def __init__(self, channel: nn.Module, spatial: nn.Module, _dim: int, **_factory_kwargs: Any) -> None:
        super().__init__()
        self.channel, self.spatial = channel, spatial

    def forward(self, z: Tensor) -> Tensor:
        return self.channel(z) + self.spatial(z)


class Weighted(nn.Module):
    """w * channel(z) + (1 − w) * spatial(z), with a learned w for each channel that starts at ½."""

    def __init__(self, channel: nn.Module, spatial: nn.Module, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.channel, self.spatial = channel, spatial
        self.balance = nn.Parameter(torch.zeros(dim, **factory_kwargs))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.balance)

    def forward(self, z: Tensor) -> Tensor:
        weight = self.balance.sigmoid()
        return weight * self.channel(z) + (1 - weight) * self.spatial(z)


@register_notrace_module
class OverPositions(nn.Module):
    """BN, then `mix` on the map as a sequence of positions: (b, c, h, w) → (b, c, h, w)."""

    def __init__(self, mix: nn.Module, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(dim, **factory_kwargs)
        self.mix = mix

    def forward(self, x: Tensor) -> Tensor:
        b, c, h, w = x.shape
        z = self.norm(x).permute(0, 2, 3, 1).reshape(b, h * w, c)
        return self.mix(z).reshape(b, h, w, c).permute(0, 3, 1, 2)


class MBConv(nn.Sequential):
    """MaxViT's local mixer, as wide as the conv encoder: BN, 1×1, BN, GELU, depthwise 3×3, BN, GELU, SE, 1×1."""

    def __init__(self, dim: int, **factory_kwargs: Any) -> None:
        hidden = EXPANSION * dim
        super().__init__(
            OrderedDict(
                norm=nn.BatchNorm2d(dim, **factory_kwargs),
                expand=ConvNorm(dim, hidden, 1, **factory_kwargs),
                expand_act=nn.GELU(),
                depthwise=ConvNorm(hidden, hidden, 3, groups=hidden, **factory_kwargs),
                depthwise_act=nn.GELU(),
                excite=SqueezeExcite(hidden, rd_channels=max(1, dim // 4), act_layer=nn.SiLU, **factory_kwargs),
                project=nn.Conv2d(hidden, dim, 1, **factory_kwargs),
            )
        )


class StandoutMlp(Mlp):
    """An FFN with adaptive dropout (Ba and Frey 2013) on its hidden units.

    With inputs a and the first layer's weights w, unit j is kept with probability sigmoid(Σ_i (α w_ji + β) a_i).
    Evaluation multiplies by that probability instead.
    """

    def __init__(self, dim: int, hidden: int, alpha: float = 1.0, beta: float = 0.0, **factory_kwargs: Any) -> None:
        super().__init__(dim, hidden, **factory_kwargs)
        self.alpha, self.beta = alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.fc1(x)
        keep = (self.alpha * (hidden - self.fc1.bias) + self.beta * x.sum(-1, keepdim=True)).sigmoid()
        if self.training:
            keep = torch.rand_like(keep) < keep
        return self.fc2(self.act(hidden) * keep)


@register_notrace_module
class XcitLayer(nn.Module):
    """XCiT's three residual steps (El-Nouby et al. 2021), XCA, LPI and an FFN: (b, c, h, w) → (b, c, h, w)."""

    def __init__(self, dim: int, drop_path: float, mlp: type[Mlp], **factory_kwargs: Any) -> None:
        super().__init__()
        self.layer = XCABlock(
            dim, compute_head_count(dim), qkv_bias=True, drop_path=drop_path, eta=LAYER_SCALE, **factory_kwargs
        )
        self.layer.mlp = mlp(dim, EXPANSION * dim, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        b, c, h, w = x.shape
        tokens = self.layer(x.permute(0, 2, 3, 1).reshape(b, h * w, c), h, w)
        return tokens.reshape(b, h, w, c).permute(0, 3, 1, 2)

    def fuse(self) -> nn.Module:
        return fold_batch_norms(self)
