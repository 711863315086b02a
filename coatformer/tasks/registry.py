"""Looks up the class that does one job for one task.

The task `NAME` is the package `tasks/NAME/`, and is registered by a row of `KINDS` in `weights/spec.py`. Its module
`JOB.py` defines `ADAPTER`, a subclass of the class in `tasks/base/JOB.py`. Only the requested module is imported.
"""

from importlib import import_module
from typing import Any, Literal

from ..weights.spec import KINDS

Job = Literal["processing", "inference", "outputs", "export", "explain", "config", "data", "training", "evaluation"]


def list_tasks() -> list[str]:
    return list(dict.fromkeys(kind.task for kind in KINDS.values()))


def get_adapter_class(task_name: str, job: Job) -> Any:
    return import_module(f".{task_name}.{job}", __package__).ADAPTER
