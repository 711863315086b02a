"""Projections from a student's feature map to a teacher's, whose channels are standardized so that all count."""

import torch
from timm.layers import Mlp
from torch import Tensor, nn
from torch.nn import functional as F

from ..grafting.regression import Ridge

_VARIANCE_FLOOR = 0.1  # times the median variance. Standardizing a constant channel would amplify its rounding errors.


def align_feature_maps(features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both feature maps at the coarser of their resolutions, (b, h, w, c)."""
    size = min((x.shape[2], x.shape[3]) for x in (features, target))
    features, target = (F.adaptive_avg_pool2d(x, size) if x.shape[-2:] != size else x for x in (features, target))
    return features.permute(0, 2, 3, 1), target.float().permute(0, 2, 3, 1)


class MlpProjection(nn.Module):
    """Trained from random weights, which suits a random student and a teacher of another architecture."""

    def __init__(self, channels: int, teacher_channels: int) -> None:
        super().__init__()
        self.projection = Mlp(channels, 2 * channels, teacher_channels)
        self.standardise = nn.BatchNorm2d(teacher_channels, affine=False)

    def forward(self, features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction and its target, both (b, h, w, c)."""
        features, target = align_feature_maps(features, target)
        return self.projection(features).float(), self.standardise(target.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class LinearProjection(nn.Module):
    """Starts at its least-squares fit. The gradients of a random one would degrade a pretrained student."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, teacher_channels: int) -> None:
        super().__init__()
        self.projection = nn.Linear(channels, teacher_channels)
        self.register_buffer("mean", torch.zeros(teacher_channels))
        self.register_buffer("std", torch.ones(teacher_channels))

    @torch.no_grad()
    def fit_weights(self, features: Tensor, target: Tensor) -> None:
        x, y = (feature_map.flatten(0, 2).float() for feature_map in align_feature_maps(features, target))
        variance = y.var(0, correction=0)
        self.mean.copy_(y.mean(0))
        self.std.copy_((variance + _VARIANCE_FLOOR * variance.median() + 1e-5).sqrt())
        weight, bias = Ridge(x, (y - self.mean) / self.std).solve()
        self.projection.load_state_dict({"weight": weight, "bias": bias})

    def forward(self, features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction and its target, both (b, h, w, c)."""
        features, target = align_feature_maps(features, target)
        return self.projection(features).float(), (target - self.mean) / self.std
