"""The model that mmengine's Runner trains in a distillation: a student, its projections and its teachers."""

import functools
import itertools
from collections import deque
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from timm.utils import reparameterize_model
from torch import Tensor, nn

from ...errors import UsageError
from ...grafting import can_graft, graft
from ...models import CoAtFormer
from ...pretraining.loss import (
    FeatureLoss,
    compute_kl_divergence,
    compute_mean_probabilities,
    compute_targets,
    extract_features,
    get_class_names,
)
from ...pretraining.teacher import Teacher
from ...weights.network import validate_global_pool
from ..whole_network import WholeNetwork

_STEPS_BETWEEN_USES = 48  # fewer where the cached batches would take more than _MAX_CACHE_BYTES
_MAX_CACHE_BYTES = 2 * 10**9
_MAX_CROPS_PER_IMAGE = 4  # in a graft
_PROJECTION_CROP_COUNT = 512
_MAX_CALIBRATION_PIXELS = 60 * 10**6  # of all those crops, whose feature maps are in memory together
_LABEL_WEIGHT = 0.1  # in the target probabilities of a labelled image. The rest is the teachers'.


class StudentNetwork(WholeNetwork):
    def forward(self, x: Tensor, last_stage_only: bool = False) -> list[Tensor]:  # type: ignore[override]
        """The result of `extract_features`. With `last_stage_only`, `x` is the input of the last stage."""
        if not last_stage_only:
            return extract_features(self.net, x)
        last = self.net.norm(self.net.stages[-1](x))
        return [x, last, last.mean((2, 3), keepdim=True)]

    def get_early_stages(self) -> nn.Module:
        return nn.Sequential(self.net.stem, *self.net.stages[:-1])


@MODELS.register_module()
class Distiller(BaseModel):
    """A smooth L1 loss on each teacher's features, and the KL divergence from the classifiers' probabilities.

    Args:
        backbone: the student's `model_name`, `with_cp`, and arguments for `timm.create_model`.
        teacher: the arguments of `Teacher`, or a list of them. The first teacher is the donor of a graft.
        mean, std: with which the pipeline has normalized the images.
        uses: how often each batch is trained on, now and in later steps, where every other use is mirrored. A step
            then holds that many batches, and the teachers, which cost more than a small student, see only one.
        logit_weight: of the KL divergence. Above 0, the student of a classifier is a classifier of the same classes.
        graft_crops: from how many crops a ConvNeXt teacher is grafted into a random student. 0 is for no graft.
        last_stage_only: freeze the others. `uses` then reuses their output too, so a step costs much less.
        mirror_reuses: False disables the mirroring of `uses`.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        teacher: dict[str, Any] | list[dict[str, Any]],
        mean: list[float],
        std: list[float],
        uses: int = 1,
        logit_weight: float = 0.0,
        graft_crops: int = 0,
        last_stage_only: bool = False,
        mirror_reuses: bool = True,
    ) -> None:
        super().__init__()
        for name, value, minimum in (("uses", uses, 1), ("graft_crops", graft_crops, 0)):
            if not (isinstance(value, int) and value >= minimum):
                raise UsageError(f"model.{name} must be an integer of at least {minimum}, not {value}")
        if not (isinstance(logit_weight, int | float) and logit_weight >= 0):
            raise UsageError(f"model.logit_weight must be 0 or more, not {logit_weight}")
        validate_global_pool(backbone)
        self.teachers = [Teacher(**arguments) for arguments in ([teacher] if isinstance(teacher, dict) else teacher)]
        self.num_classes = len(get_class_names(self.teachers)) if logit_weight else 0
        self.backbone = StudentNetwork(num_classes=self.num_classes, **backbone)
        self.has_donor = bool(graft_crops) and can_graft(self.backbone.net, self.teachers[0].net)
        # The projections, under the name that they have in stored checkpoints.
        self.guesses = FeatureLoss(self.backbone.net, self.teachers, is_linear=self.has_donor)
        self.mean, self.std = mean, std
        self.cached_batches: deque[list[Tensor]] = deque(maxlen=(uses - 1) * _STEPS_BETWEEN_USES + 1)
        self.uses, self.logit_weight, self.graft_crops = uses, logit_weight, graft_crops
        self.last_stage_only, self.mirror_reuses = last_stage_only, mirror_reuses
        if last_stage_only:
            if not isinstance(self.backbone.net, CoAtFormer):
                raise UsageError("model.last_stage_only is for a CoAtFormer")
            self.backbone.get_early_stages().requires_grad_(False)

    @torch.no_grad()
    def start(self, loader: Any, random_weights: bool) -> bool:
        """Before the first step: graft the donor if there is one, and fit the projections. True after a graft."""
        if not self.has_donor:
            return False
        crop_count = min(
            self.graft_crops if random_weights else _PROJECTION_CROP_COUNT,
            _MAX_CROPS_PER_IMAGE * len(loader.dataset),
            max(1, _MAX_CALIBRATION_PIXELS // loader.dataset[0]["inputs"][0].numel()),
        )
        indices = itertools.cycle(torch.randperm(len(loader.dataset)).tolist())
        crops = torch.stack([loader.dataset[i]["inputs"] for i in itertools.islice(indices, crop_count)])
        crops = self.data_preprocessor.cast_data(crops)
        if random_weights:
            donor = self.teachers[0]
            donor.to(crops.device)
            graft(self.backbone.net, donor.net, crops, lambda x: donor.normalize_pixels(self._denormalize_inputs(x)))
        self.eval()
        batches = crops[-_PROJECTION_CROP_COUNT:].split(16)
        self.guesses.fit_projections([(self.backbone(batch), self._compute_targets(batch)) for batch in batches])
        self.train()
        return random_weights

    @functools.cached_property
    def _frozen_stages(self) -> nn.Module:
        """A folded copy, made at the first step. It is no submodule, so it stays out of the checkpoints."""
        return reparameterize_model(self.backbone.get_early_stages()).eval()

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor") -> Any:
        if mode == "tensor":
            return self.backbone(inputs)
        targets = self._compute_targets(inputs)
        labels = (data_samples or {}).get("label", inputs.new_full([len(inputs)], -1, dtype=torch.long))
        if self.last_stage_only:
            with torch.no_grad():
                inputs = self._frozen_stages(inputs)
        if mode == "loss":
            inputs, labels, *targets = self._append_cached_batches([inputs, labels, *targets])
        features = self.backbone(inputs, self.last_stage_only)
        if self.num_classes:
            logits = self.backbone.net.forward_head(features[1])
            probabilities = compute_mean_probabilities(self.teachers, targets)
        if mode == "loss":
            loss = self.guesses(features, targets)
            if self.num_classes:
                loss = loss + self.logit_weight * compute_kl_divergence(logits, _mix_labels(probabilities, labels))
            return {"loss": loss}

        scores = {"similarity": self.guesses.compute_similarity(features, targets)}
        if self.num_classes:
            scores["agreement"] = (logits.argmax(1) == probabilities.argmax(1)).float()
            scores["top1"] = (logits.argmax(1) == labels).float().where(labels >= 0, torch.nan)
        return [dict(zip(scores, row, strict=True)) for row in torch.stack(list(scores.values()), 1).tolist()]

    def _denormalize_inputs(self, inputs: Tensor) -> Tensor:
        mean, std = (torch.tensor(x).to(inputs, non_blocking=True).view(-1, 1, 1) for x in (self.mean, self.std))
        return inputs * std + mean

    def _compute_targets(self, inputs: Tensor) -> list[Tensor]:
        return compute_targets(self.teachers, self._denormalize_inputs(inputs), normalize_middle=self.has_donor)

    def _append_cached_batches(self, batch: list[Tensor]) -> list[Tensor]:
        """Images and targets, joined with earlier ones. Those lie closer together until enough steps have passed."""
        self.cached_batches.appendleft(batch)
        if len(self.cached_batches) > max(self.uses, _MAX_CACHE_BYTES / sum(x.nbytes for x in batch)):
            self.cached_batches.pop()
        # A mirrored feature map is not that of the mirrored image.
        can_mirror = self.mirror_reuses and not self.last_stage_only
        ages = torch.linspace(0, len(self.cached_batches) - 1, self.uses).round().int().tolist()
        batches = [
            [x.flip(-1) if use % 2 and x.ndim > 1 and can_mirror else x for x in self.cached_batches[age]]
            for use, age in enumerate(ages)
        ]
        return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]


def _mix_labels(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Move the probabilities towards each image's label, unless that is −1."""
    one_hot = torch.arange(probabilities.shape[1], device=labels.device) == labels[:, None]
    return probabilities.lerp(one_hot.float(), _LABEL_WEIGHT * (labels >= 0)[:, None])
