"""The evaluation job: the evaluator, and how the model predicts in validation and testing."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from ...data.description import DataSet
from ...engine.metrics import DetailedMetric
from ...engine.runner import PredictFn
from ...errors import UsageError
from ...weights.store import StoredModel


class EvaluationAdapter(ABC):
    metric_class: ClassVar[type[DetailedMetric]]
    key_metrics: ClassVar[tuple[str, ...]]
    """The first of these that a run reports selects its best checkpoint. Higher is better."""
    image_score_name: ClassVar[str] = ""
    """The report's name for the scores in `EvaluationResult.images`."""

    def __init__(self, config: Any) -> None:
        """`config` is the same task's `ConfigAdapter`."""
        self.config, self.cfg = config, config.cfg

    @property
    def dump_metric_type(self) -> str:
        """The registered type of the metric that saves raw predictions."""
        return "DumpResults"

    def set_evaluators(self, dataset: DataSet, annotation_directory: Path) -> None:
        for split in ("val", "test"):
            if self.cfg.get(f"{split}_dataloader"):
                self.cfg[f"{split}_evaluator"] = self.create_evaluator(dataset, annotation_directory)

    def create_evaluator(self, dataset: DataSet, annotation_directory: Path) -> dict[str, Any]:
        return {"type": self.metric_class.__name__}

    def replace_library_metric(self, split: str) -> None:
        """Replace a library's metric that has default arguments with `metric_class`, which has per-class results."""
        if isinstance(metric := self.cfg.get(f"{split}_evaluator"), dict):
            kwargs = {
                key: value
                for key, value in metric.items()
                if key != "_scope_" and value is not None and value is not False
            }
            self.cfg[f"{split}_evaluator"] = self.convert_metric(kwargs) or metric

    def convert_metric(self, metric: dict[str, Any]) -> dict[str, Any] | list[dict[str, Any]] | None:
        """Return an evaluator with `metric_class` that is equivalent to `metric`, or None if there is none."""
        return None

    def create_tta_overrides(self) -> dict[str, Any]:
        """Return the `model` and the `test_dataloader` for test-time augmentation."""
        raise UsageError("--tta is for segmenters and box-only detectors: mmdet cannot merge masks")

    @abstractmethod
    def load_weights(self, model: Any, stored: StoredModel) -> None:
        """Load weights that must match `model` in every tensor."""

    def create_predict_fn(self, model: Any, split: str, thresholds: list[float] | None = None) -> PredictFn | None:
        """Return the function that the loop of `split` predicts with, or None for the model's `test_step`."""
        return None
