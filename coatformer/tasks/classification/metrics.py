"""A classifier's metrics."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.registry import METRICS

from ...engine.metrics import (
    WRONG_CLASS,
    ClassCounts,
    DetailedMetric,
    EvaluationResult,
    ImageRecord,
    LabelError,
    Scorer,
    compute_confidence_curve,
    create_class_rows,
    to_percent,
)


@METRICS.register_module()
class ClassScores(DetailedMetric):
    """`top1`, its mean over the classes as `balanced_top1`, and `top5` if there are more than five classes."""

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        targets = data_batch["data_samples"]
        for sample, label, path in zip(data_samples, targets["label"].tolist(), targets["img_path"], strict=True):
            scores = sample["scores"]
            top_scores, top_indices = (values.tolist() for values in scores.topk(min(5, len(scores))))
            label_score, predicted = scores[label].item(), top_indices[0]
            other_score = next((score for score, i in zip(top_scores, top_indices, strict=True) if i != label), 0)
            kind = "" if predicted == label else WRONG_CLASS
            label_error = LabelError((1 + other_score - label_score) / 2, kind, label, predicted)
            record = ImageRecord(path, Counter([(label, predicted)]), label_score, label_error)
            self.results.append((record, top_scores[0], predicted == label, label in top_indices))

    def compute_result(self, results: list[Any], class_names: list[str]) -> EvaluationResult:
        self.records, confidences, is_correct, is_in_top5 = zip(*results, strict=True)
        self.counts = ClassCounts(self.records, len(class_names))
        correct, labeled, predicted = self.counts.sum_counts()
        columns = {"top1": to_percent(correct, labeled), "precision": to_percent(correct, predicted)}
        metrics = {"top1": 100 * sum(is_correct) / len(results), "balanced_top1": float(np.nanmean(columns["top1"]))}
        if len(class_names) > 5:
            metrics["top5"] = 100 * sum(is_in_top5) / len(results)
        curve = compute_confidence_curve(np.array(confidences), np.array(is_correct), len(results))
        return EvaluationResult(metrics, create_class_rows(class_names, labeled, columns), curve=curve)

    def create_scorer(self, metric_name: str) -> Scorer:
        def compute_top1(weights: np.ndarray) -> np.ndarray:
            correct, labeled, _ = self.counts.sum_counts(weights)
            return to_percent(np.append(correct.sum(), correct), np.append(labeled.sum(), labeled))

        return compute_top1
