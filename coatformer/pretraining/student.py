"""A student of the pretraining loop: a network with its projections and its optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn

from ..muon import BatchedMuon
from .loss import FeatureLoss, compute_kl_divergence, extract_features
from .teacher import Teacher

_WEIGHT_DECAY = 0.05


class Student(nn.Module):
    """`network` is a timm classifier of the teachers' classes, on the device that trains it."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, teachers: Sequence[Teacher], learning_rate: float, logit_weight: float) -> None:
        super().__init__()
        self.network, self.feature_loss = network, FeatureLoss(network, teachers)
        self.learning_rate, self.logit_weight = learning_rate, logit_weight
        self.register_buffer("mean", torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1), persistent=False)
        self.to(next(network.parameters()).device).train()
        self.optimizer = BatchedMuon(param_groups_weight_decay(self, _WEIGHT_DECAY), learning_rate)
        self.optimizer.bfloat16 = self.mean.is_cuda

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """RGB from 0 to 1 → the result of `extract_features`."""
        with self._autocast():
            return extract_features(self.network, (pixels - self.mean) / self.std)

    def compute_logits(self, features: list[Tensor]) -> Tensor:
        return self.network.forward_head(features[1].float())

    def compute_losses(self, pixels: Tensor, targets: list[Tensor], probabilities: Tensor) -> Tensor:
        """The feature loss and the weighted KL divergence."""
        features = self(pixels)
        with self._autocast():
            feature_loss = self.feature_loss(features, targets)
        divergence = compute_kl_divergence(self.compute_logits(features), probabilities)
        return torch.stack([feature_loss, self.logit_weight * divergence])

    def update_weights(self, learning_rate_factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate * learning_rate_factor
        self.optimizer.step()

    def _autocast(self) -> torch.autocast:
        """Without the cache of cast weights, which a CUDA graph cannot capture."""
        return torch.autocast(self.mean.device.type, torch.bfloat16, enabled=self.mean.is_cuda, cache_enabled=False)
