"""A distilled backbone runs as a classifier without classes."""

from ..classification.inference import Classifier

ADAPTER = Classifier
