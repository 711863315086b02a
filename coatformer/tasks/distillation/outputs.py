"""A backbone has no classes, so `Predictor` never draws its output."""

from ..classification.outputs import ClassificationOutputs

ADAPTER = ClassificationOutputs
