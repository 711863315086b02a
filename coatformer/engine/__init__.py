"""Extensions of MMEngine for training and evaluation: the runner, loops, hooks, resuming and distributed runs."""

from .. import openmmlab  # noqa: F401 (before anything imports mmengine)
from . import amp, progress, runner  # noqa: F401 (they register their types)
