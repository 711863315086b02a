"""A distillation's metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.registry import METRICS

from ...engine.metrics import DetailedMetric, EvaluationResult


@METRICS.register_module()
class Similarity(DetailedMetric):
    """`similarity`: the mean cosine between a teacher's features and a student's prediction of them. Chance is 0.

    A classifier also has `agreement`, the fraction of images with the teacher's class, and `top1` on labeled images.
    """

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += data_samples

    def compute_result(self, results: list[Any], class_names: list[str]) -> EvaluationResult:
        columns = {
            name: [row[name] for row in results if not (name == "top1" and np.isnan(row[name]))] for name in results[0]
        }
        return EvaluationResult({name: 100 * sum(values) / len(values) for name, values in columns.items() if values})
