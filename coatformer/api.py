"""The commands, for Python. Each raises `UsageError` where the command would exit with status 2.

Each name is imported on first use, so that prediction loads neither the training code nor ONNX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UsageError, translate_import_errors

if TYPE_CHECKING:
    from .benchmark.measure import benchmark
    from .data.loading import read_data_set as check
    from .evaluation.evaluate import evaluate
    from .explain.explain import explain
    from .explain.explainer import Explainer
    from .export.onnx_file import export
    from .inference.predict import predict
    from .inference.predictor import Predictor
    from .training.run import train
    from .workflows.compare import compare
    from .workflows.publish import publish

_MODULES = {
    "Explainer": ".explain.explainer",
    "Predictor": ".inference.predictor",
    "benchmark": ".benchmark.measure",
    "check": ".data.loading",
    "compare": ".workflows.compare",
    "evaluate": ".evaluation.evaluate",
    "explain": ".explain.explain",
    "export": ".export.onnx_file",
    "predict": ".inference.predict",
    "publish": ".workflows.publish",
    "train": ".training.run",
}

__all__ = [
    "Explainer",
    "Predictor",
    "UsageError",
    "benchmark",
    "check",
    "compare",
    "evaluate",
    "explain",
    "export",
    "predict",
    "publish",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with translate_import_errors():
        return getattr(import_module(_MODULES[name], __package__), "read_data_set" if name == "check" else name)
