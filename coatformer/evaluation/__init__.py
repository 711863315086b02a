"""Evaluation of a stored model on a dataset."""

from .. import openmmlab  # noqa: F401 (first, for its message about a missing extra)
