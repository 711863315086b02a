"""A classifier's initial weights."""

from typing import Any

from ...weights.store import StoredModel
from ..base.training import TrainingAdapter
from ..class_rows import RowLayout

_PAPER_VARIANTS = ("coatformer_t", "coatformer_s", "coatformer_b", "coatformer_l")


class ClassificationTraining(TrainingAdapter):
    def get_default_weights(self, own_data: bool) -> str | None:
        if not own_data and self.config.backbone.model_name in _PAPER_VARIANTS:
            return None  # the paper's ImageNet runs start from random weights
        return super().get_default_weights(own_data)

    def load_initial_weights(self, model: Any, stored: StoredModel, has_same_classes: bool) -> str:
        return model.backbone.load_initial_weights(stored, has_same_classes)

    def find_row_layouts(self, model: Any, stored: StoredModel, class_count: int) -> dict[str, RowLayout]:
        classifiers = model.backbone.net.pretrained_cfg["classifier"]
        classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
        return {
            key: RowLayout()
            for key in stored.state_dict
            if key.removeprefix("backbone.net.").rpartition(".")[0] in classifiers
        }


ADAPTER = ClassificationTraining
