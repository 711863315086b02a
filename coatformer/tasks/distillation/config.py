"""Adapting a distillation's config, and opening its teachers."""

import functools

from mmengine.config import ConfigDict

from ...errors import UsageError
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel, open_model
from ..classification.config import ClassificationConfig
from .distiller import Distiller


class DistillationConfig(ClassificationConfig):
    @staticmethod
    def matches_model(model_config: ConfigDict) -> bool:
        return model_config.get("type") == Distiller.__name__

    @functools.cached_property
    def teachers(self) -> list[StoredModel]:
        """The first is the donor of a graft. Each `model_name` in the config becomes that teacher's `address`."""
        configs = self.cfg.model.teacher
        teachers = []
        for config in configs if isinstance(configs, list | tuple) and configs else [configs]:
            if not isinstance(config, dict) or config.keys() - {"weight"} != {"model_name", "size"}:
                raise UsageError(
                    "a teacher has two settings, model.teacher.model_name and model.teacher.size, and optionally weight"
                )
            teachers.append(open_model(config["model_name"]))
            config["model_name"] = teachers[-1].uri
        return teachers

    def set_num_classes(self, num_classes: int, with_mask: bool) -> None:
        """The student has its teachers' classes."""

    def set_normalization(self, spec: ModelSpec) -> None:
        super().set_normalization(spec)
        self.cfg.model.update(spec.normalization)  # the model inverts it for the teachers

    def remove_training(self) -> None:
        if "teacher" in self.cfg.model:
            raise UsageError(
                "a distillation's config has no head to score. Leave the config out if its teacher was a classifier, "
                "or fine-tune it with `train --weights`."
            )
        super().remove_training()


ADAPTER = DistillationConfig
