"""A distilled backbone is processed as a classifier without classes."""

from ..classification.processing import ClassificationProcessor

ADAPTER = ClassificationProcessor
