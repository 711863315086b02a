"""The distillation loss: each teacher's features, through projections of their own, and their class probabilities."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import UsageError
from .projections import LinearProjection, MlpProjection
from .teacher import Teacher

_TARGETS_PER_TEACHER = 3


def extract_features(network: Any, images: Tensor) -> list[Tensor]:
    """The feature maps of a student's last two stages, and the last one's average as a map of 1×1."""
    middle, last = network.forward_intermediates(images, indices=2, norm=True, intermediates_only=True)
    return [middle, last, last.mean((2, 3), keepdim=True)]


def compute_targets(teachers: Sequence[Teacher], pixels: Tensor, normalize_middle: bool = True) -> list[Tensor]:
    """The three outputs of each teacher in turn.

    `normalize_middle` applies a LayerNorm to the middle feature map. A grafted stage ends with the LayerNorm with
    which the donor's next stage begins.
    """
    targets = []
    for teacher in teachers:
        middle, last, pooled = teacher(pixels)
        if normalize_middle:
            middle = F.layer_norm(middle.movedim(1, -1), middle.shape[1:2]).movedim(-1, 1)
        targets += [middle, last, pooled]
    return targets


def get_class_names(teachers: Sequence[Teacher]) -> list[str]:
    """The classes of the teachers that are classifiers, or none."""
    class_lists = {tuple(teacher.class_names) for teacher in teachers if teacher.class_names}
    if len(class_lists) > 1:
        raise UsageError("the teachers have different classes. Set logit_weight=0 to learn their features alone.")
    return list(class_lists.pop()) if class_lists else []


def compute_mean_probabilities(teachers: Sequence[Teacher], targets: list[Tensor]) -> Tensor:
    """The weighted mean of the classifiers' probabilities, (b, classes), from the result of `compute_targets`."""
    pooled_targets = targets[_TARGETS_PER_TEACHER - 1 :: _TARGETS_PER_TEACHER]
    weighted = [
        teacher.weight * teacher.compute_probabilities(pooled)
        for teacher, pooled in zip(teachers, pooled_targets, strict=True)
        if teacher.class_names
    ]
    return F.normalize(torch.stack(weighted).sum(0), p=1, dim=1)


def compute_kl_divergence(logits: Tensor, probabilities: Tensor) -> Tensor:
    return F.kl_div(logits.float().log_softmax(1), probabilities, reduction="batchmean")


class FeatureLoss(nn.ModuleList):
    """The weighted sum of smooth L1 losses between projected student features and targets. It holds the projections."""

    def __init__(self, network: Any, teachers: Sequence[Teacher], is_linear: bool = True) -> None:
        middle, last = (layer["num_chs"] for layer in network.feature_info[-2:])
        projection = LinearProjection if is_linear else MlpProjection
        super().__init__(
            projection(*channels)
            for teacher in teachers
            for channels in zip((middle, last, last), teacher.channels, strict=True)
        )
        self.loss_weights = [teacher.weight for teacher in teachers for _ in range(_TARGETS_PER_TEACHER)]

    def forward(self, features: list[Tensor], targets: list[Tensor]) -> Tensor:
        pairs = zip(self.loss_weights, self._project_features(features, targets), strict=True)
        return torch.stack([weight * F.smooth_l1_loss(*pair) for weight, pair in pairs]).sum()

    def compute_similarity(self, features: list[Tensor], targets: list[Tensor]) -> Tensor:
        """The mean cosine between predictions and targets, for each image."""
        pairs = self._project_features(features, targets)
        return torch.stack([F.cosine_similarity(*pair, dim=-1).mean((1, 2)) for pair in pairs]).mean(0)

    def fit_projections(self, batches: Sequence[tuple[list[Tensor], list[Tensor]]]) -> None:
        """Set linear projections to their least-squares fit on batches of features and targets."""
        for index, projection in enumerate(self):
            features = torch.cat([batch[index % _TARGETS_PER_TEACHER] for batch, _ in batches])
            projection.fit_weights(features, torch.cat([batch[index] for _, batch in batches]))  # type: ignore[operator]

    def _project_features(self, features: list[Tensor], targets: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [
            projection(features[index % _TARGETS_PER_TEACHER], target)
            for index, (projection, target) in enumerate(zip(self, targets, strict=True))
        ]
