"""Evaluating a classifier."""

from typing import Any, ClassVar

from ...engine.metrics import DetailedMetric
from ...weights.store import StoredModel
from ..base.evaluation import EvaluationAdapter
from .metrics import ClassScores


class ClassificationEvaluation(EvaluationAdapter):
    metric_class: ClassVar[type[DetailedMetric]] = ClassScores
    key_metrics: ClassVar[tuple[str, ...]] = ("top1",)
    image_score_name = "probability of the right class"

    def load_weights(self, model: Any, stored: StoredModel) -> None:
        model.backbone.load_exact_weights(stored)


ADAPTER = ClassificationEvaluation
