"""A distillation's initial weights, which may be a graft of its first teacher."""

import functools
import hashlib
from typing import Any

import torch
from mmengine.dist import broadcast
from mmengine.hooks import Hook

from ...errors import UsageError
from ...grafting import can_graft
from ...weights.network import create_network, get_network_kwargs
from ...weights.origin import Origin
from ...weights.store import StoredModel
from ..base.training import TrainingAdapter


class DistillationTraining(TrainingAdapter):
    @functools.cached_property
    def has_donor(self) -> bool:
        donor, student = self.config.teachers[0].require_spec(), self.config.backbone
        with torch.device("meta"):
            return bool(self.cfg.model.get("graft_crops")) and can_graft(
                create_network(student.model_name, **get_network_kwargs(student)),
                donor.is_timm and create_network(donor.architecture, **donor.model_args),
            )

    @property
    def has_user_classes(self) -> bool:
        specs = [teacher.require_spec() for teacher in self.config.teachers]
        return any(spec.origin.images and spec.labels.names for spec in specs)

    def configure_random_initialization(self) -> str:
        if self.has_donor:
            return "The run starts from a graft of its teacher."
        if self.cfg.model.get("last_stage_only"):
            raise UsageError(
                "model.last_stage_only would leave the other stages random, as this teacher cannot be grafted. "
                "Give --weights, or a ConvNeXt teacher, or --cfg-options model.last_stage_only=False."
            )
        return super().configure_random_initialization()

    def load_initial_weights(self, model: Any, stored: StoredModel, has_same_classes: bool) -> str:
        return model.backbone.load_initial_weights(stored, has_same_classes)

    def create_origin(self, initial_weights: StoredModel | None, image_count: int) -> Origin:
        teachers = self.config.teachers
        origin = super().create_origin(initial_weights or (teachers[0] if self.has_donor else None), image_count)
        origin.teacher = teachers[0].name
        origin.sources = sorted({*origin.sources, *(source for teacher in teachers for source in teacher.sources)})
        return origin

    def compute_fingerprints(self) -> dict[str, str]:
        digest = hashlib.sha256()
        for teacher in self.config.teachers:
            for key in sorted(teacher.state_dict.keys() - set(teacher.migrated_keys)):
                digest.update(teacher.state_dict[key].float().contiguous().numpy().data)
        return {"teacher": digest.hexdigest()}

    def create_hooks(self) -> list[Hook]:
        return [GraftHook()]


class GraftHook(Hook):
    """Initializes the `Distiller` of a new run. A graft is slow, so it is saved as a checkpoint."""

    priority = "HIGH"

    def before_train(self, runner: Any) -> None:
        if runner.resumed:
            return
        model = runner.bare_model
        is_grafted = model.start(runner.train_dataloader, random_weights=not runner.cfg.get("load_from"))
        for tensor in model.state_dict().values():  # each process has fitted them to different crops
            broadcast(tensor)
        if is_grafted:
            for ema_model in runner.get_ema_models():  # it is a copy of the random weights
                ema_model.load_state_dict(model.state_dict())
            unit = "epoch" if "max_epochs" in runner.cfg.train_cfg else "iter"
            runner.save_checkpoint(runner.work_dir, f"{unit}_0.pth", meta={"epoch": 0, "iter": 0})


ADAPTER = DistillationTraining
