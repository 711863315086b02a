"""A segmenter's metrics."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.registry import METRICS

from ...data.masks import IGNORE_INDEX
from ...engine.metrics import (
    MISPLACED,
    MISSING,
    WRONG_CLASS,
    ClassCounts,
    DetailedMetric,
    EvaluationResult,
    ImageRecord,
    LabelError,
    Scorer,
    create_class_rows,
    prepend_mean,
    to_percent,
)

_THRESHOLDS = torch.tensor([0.01, 0.02, *(i / 20 for i in range(1, 20)), 0.98, 0.99])
_CHUNK_ROWS = 256  # of an image, that are counted at once


@METRICS.register_module()
class MaskScores(DetailedMetric):
    """`mIoU`: the mean over the classes that occur in the masks or in the predictions, as in mmseg.

    With `choose_threshold`, two classes are told apart at the probability that gives the best score.
    `unscored_classes` are the indices of the model's classes that the dataset does not label.
    """

    def __init__(self, choose_threshold: bool = False, unscored_classes: Sequence[int] = ()) -> None:
        super().__init__()
        self.choose_threshold, self.unscored_classes = choose_threshold, list(unscored_classes)

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            ground_truth, predicted = sample["gt_sem_seg"]["data"], sample["pred_sem_seg"]["data"]
            if by_level := self.choose_threshold and "margin" in sample:
                predicted = sample["margin"]["data"]
            counts = torch.zeros(256 * 256, dtype=torch.long)
            for a, b in zip(ground_truth.split(_CHUNK_ROWS, 1), predicted.cpu().split(_CHUNK_ROWS, 1), strict=True):
                b = torch.bucketize(b, _THRESHOLDS.logit()) if by_level else b.long()
                counts += torch.bincount((a.cpu() * 256 + b).flatten(), minlength=len(counts))
            pairs = [
                (divmod(pair, 256), int(counts[pair])) for pair in counts[: IGNORE_INDEX * 256].nonzero()[:, 0].tolist()
            ]
            self.results.append((pairs, sample["img_path"], by_level))

    def compute_result(self, results: list[Any], class_names: list[str]) -> EvaluationResult:
        result = EvaluationResult({})
        if results[0][2]:
            self.records = _choose_threshold(results, result)
        else:
            self.records = [_create_record(path, Counter(dict(pairs))) for pairs, path, _ in results]
        self.counts = ClassCounts(self.records, len(class_names))
        scores = self.create_scorer("mIoU")(np.ones(len(results)))
        correct, labeled, predicted = self.counts.sum_counts()
        predicted[self.unscored_classes] = 0
        columns = {
            "IoU": scores[1:],
            "precision": to_percent(correct, predicted),
            "recall": to_percent(correct, labeled),
        }
        result.metrics, result.per_class = {"mIoU": float(scores[0])}, create_class_rows(class_names, labeled, columns)
        _add_label_errors(self.records, np.nan_to_num(scores[1:]) / 100)
        return result

    def create_scorer(self, metric_name: str) -> Scorer:
        def compute_miou(weights: np.ndarray) -> np.ndarray:
            ious = _compute_ious(*self.counts.sum_counts(weights))
            ious[self.unscored_classes] = np.nan
            return prepend_mean(ious)

        return compute_miou


def _compute_ious(correct: np.ndarray, labeled: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return to_percent(correct, labeled + predicted - correct)


def _create_record(path: str, confusion: Counter[tuple[int, int]]) -> ImageRecord:
    correct = sum(count for (label, predicted), count in confusion.items() if label == predicted)
    return ImageRecord(path, confusion, correct / confusion.total() if confusion else None)


def _choose_threshold(results: list[Any], result: EvaluationResult) -> list[ImageRecord]:
    """Return the records at the best threshold, and set the `thresholds` and the `curve` of `result`.

    `results` count the pixels of each (label, level). A pixel's level is the number of thresholds that it passes.
    """
    candidates = []
    for i, threshold in enumerate(round(value, 2) for value in _THRESHOLDS.tolist()):
        records = []
        for pairs, path, _ in results:
            confusion: Counter[tuple[int, int]] = Counter()
            for (label, level), count in pairs:
                confusion[label, int(level > i)] += count
            records.append(_create_record(path, confusion))
        correct, labeled, predicted = ClassCounts(records, 2).sum_counts()
        if predicted[1]:
            result.curve.append((threshold, float(correct[1] / predicted[1]), float(correct[1] / max(1, labeled[1]))))
        candidates.append((prepend_mean(_compute_ious(correct, labeled, predicted))[0], threshold, records))
    _, threshold, records = max(candidates, key=lambda candidate: (candidate[0], -abs(candidate[1] - 0.5)))
    result.thresholds = [round(1 - threshold, 2), threshold]
    return records


def _add_label_errors(records: Sequence[ImageRecord], class_ious: np.ndarray) -> None:
    """Score each class of each image by the fraction of its area on which the mask and the model disagree.

    That is multiplied by the class's IoU over all images, because the disagreement about a class that the model has
    not learned is no evidence. An area counts as at least the class's median, so that a few pixels do not rank high.
    """
    counts = np.array([ClassCounts([record], len(class_ious)).sum_counts() for record in records])
    correct, labeled, predicted = counts.swapaxes(0, 1)
    areas = labeled + predicted - correct
    median_areas = [np.median(column[column > 0]) if column.any() else 1 for column in labeled.T]
    scores = class_ious * (areas - correct) / np.maximum(areas, median_areas)
    for i, record in enumerate(records):
        if not scores[i].any():
            continue
        worst_class = scores[i].argmax()
        pairs = (pair for pair, _ in record.confusion.most_common() if pair.count(worst_class) == 1)
        label, prediction = next(pairs)
        kind = MISPLACED
        if record.confusion[label, prediction] > 0.9 * labeled[i, label]:
            kind = WRONG_CLASS
        elif not labeled[i, prediction]:
            kind = MISSING
        record.label_error = LabelError(float(scores[i].max()), kind, label, prediction)
