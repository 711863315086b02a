"""Training: a recipe, a dataset and options become a plan, then a config, then a run."""

from .. import openmmlab  # noqa: F401 (first, for its message about a missing extra)
