"""Evaluating a student against its teachers."""

from ..classification.evaluation import ClassificationEvaluation
from .metrics import Similarity


class DistillationEvaluation(ClassificationEvaluation):
    metric_class = Similarity
    key_metrics = ("agreement", "similarity")


ADAPTER = DistillationEvaluation
