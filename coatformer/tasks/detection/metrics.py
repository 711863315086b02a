"""A detector's scores, by pycocotools."""

import contextlib
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.logging import print_log
from mmengine.registry import METRICS
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ...engine.metrics import DetailedMetric, EvaluationResult, Scorer, create_class_rows, prepend_mean, to_percent
from ...errors import UsageError, format_list
from ...runtime.atomic import require_writable, write_json
from .inference import to_coco_results
from .label_errors import find_label_errors
from .operating_point import ImageObjects, OperatingPoint
from .processing import DEFAULT_THRESHOLD
from .ranked_detections import RankedDetections

logger = logging.getLogger(__name__)


@METRICS.register_module()
class CocoScores(DetailedMetric):
    """pycocotools' APs and AR for each of `metric`, and each class's precision and recall. No detections score 0.

    COCO counts 100 detections of a class in an image. `fit_to_crowds` raises that to twice the most objects.
    As in mmdet, the detections are written to `outfile_prefix.bbox.json` and so on, and `format_only` scores nothing.
    """

    def __init__(
        self,
        ann_file: str,
        metric: Sequence[str] = ("bbox", "segm"),
        fit_to_crowds: bool = False,
        format_only: bool = False,
        outfile_prefix: str | None = None,
    ) -> None:
        super().__init__()
        if outfile_prefix:
            require_writable(Path(f"{outfile_prefix}.bbox.json"))
        elif format_only:
            raise UsageError("format_only needs a path for the results, such as test_evaluator.outfile_prefix=results")
        self.iou_types, self.format_only, self.outfile_prefix = list(metric), format_only, outfile_prefix
        with contextlib.redirect_stdout(io.StringIO()):
            self.coco_gt = COCO(ann_file)
        self.coco_gt.dataset.setdefault("info", {})  # loadRes copies it
        self.max_detections = max(100, 2 * max(map(len, self.coco_gt.imgToAnns.values()), default=0) * fit_to_crowds)
        self.ranked_detections: dict[str, list[RankedDetections]] = {}

    def _get_categories(self) -> list[dict[str, Any]]:
        """Return the category of each of the model's classes. A class that the file lacks gets an unused id.

        Without a spec, the classes are in the file's order, which is how mmdet's `CocoDataset` numbers them.
        """
        categories = self.coco_gt.loadCats(self.coco_gt.getCatIds(catNms=list(self.dataset_meta["classes"])))
        if not self.spec or self.spec.labels.names == [category["name"] for category in categories]:
            return categories
        names, ids = self.spec.labels.names, {category["name"]: category["id"] for category in categories}
        if ids.keys().isdisjoint(names):
            raise UsageError(f"the test set has none of the model's classes ({format_list(names)})")
        return [{"id": ids.get(name, i), "name": name} for i, name in enumerate(names, max(self.coco_gt.cats) + 1)]

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        category_ids = [category["id"] for category in self._get_categories()]
        for sample in data_samples:
            instances = to_coco_results(sample["pred_instances"], category_ids)
            self.results.append((sample["img_id"], sample["img_path"], instances))

    def compute_result(self, results: list[Any], class_names: list[str]) -> EvaluationResult:
        for iou_type in self.iou_types if self.outfile_prefix else ():
            detections = [
                item for item in _list_detections(results, iou_type) if item["category_id"] in self.coco_gt.cats
            ]
            write_json(path := Path(f"{self.outfile_prefix}.{iou_type}.json"), detections, indent=None)
            logger.info("Wrote %s.", path)
        if self.format_only:
            return EvaluationResult({})
        names = [category["name"] for category in self._get_categories()]
        category_ids = [category["id"] for category in self._get_categories()]
        metrics, columns = {}, {}
        for iou_type in self.iou_types:
            evaluation = self._run_coco_eval(results, iou_type, category_ids)
            self.ranked_detections[f"{iou_type}_mAP"] = RankedDetections.list_classes(
                evaluation, [image_id for image_id, *_ in results], category_ids
            )
            for name, class_scores in _compute_class_scores(evaluation, category_ids).items():
                if name in ("mAP", "mAP_50", "mAP_75"):
                    columns[f"{iou_type}_{name}"] = class_scores
                if name == "mAP" or np.isfinite(class_scores).any():  # a size without objects has no score
                    metrics[f"{iou_type}_{name}"] = float(prepend_mean(class_scores)[0])

        images = self._list_images(results, category_ids)
        thresholds = (self.spec.thresholds or [DEFAULT_THRESHOLD] * len(names)) if self.spec else None
        point = OperatingPoint(images, len(names), thresholds)
        self.records = [point.create_record(image) for image in images]
        for record, label_error in zip(self.records, find_label_errors(images, point.object_counts), strict=True):
            record.label_error = label_error
        for i in np.flatnonzero(point.object_counts):
            metrics |= {
                f"precision/{names[i]}": float(point.precision[i]),
                f"recall/{names[i]}": float(point.recall[i]),
            }
        columns |= {"precision": point.precision, "recall": point.recall}
        per_class = create_class_rows(names, point.object_counts, columns)
        return EvaluationResult(metrics, per_class, thresholds=point.thresholds, curve=point.curve)

    def create_scorer(self, metric_name: str) -> Scorer:
        classes = self.ranked_detections[metric_name]
        return lambda weights: prepend_mean(np.array([detections.compute_ap(weights) for detections in classes]))

    def _list_images(self, results: list[Any], category_ids: list[int]) -> list[ImageObjects]:
        class_indices = {category_id: i for i, category_id in enumerate(category_ids)}

        def add_labels(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
            return [
                item | {"label": class_indices[item["category_id"]]}
                for item in items
                if item["category_id"] in class_indices
            ]

        return [
            ImageObjects(path, add_labels(detections), add_labels(self.coco_gt.imgToAnns[image_id]))
            for image_id, path, detections in results
        ]

    def _run_coco_eval(self, results: list[Any], iou_type: str, category_ids: list[int]) -> COCOeval:
        detections = _list_detections(results, iou_type)
        with contextlib.redirect_stdout(io.StringIO()) as summary:
            evaluation = COCOeval(self.coco_gt, self.coco_gt.loadRes(detections) if detections else COCO(), iou_type)
            evaluation.params.imgIds = [image for image, *_ in results]
            evaluation.params.catIds = category_ids
            evaluation.params.maxDets[-1] = self.max_detections
            evaluation.evaluate()
            evaluation.accumulate()
            if self.max_detections == 100:  # it prints -1 for any other
                evaluation.summarize()
        print_log(summary.getvalue(), "current")
        return evaluation


def _list_detections(results: list[Any], iou_type: str) -> list[dict[str, Any]]:
    """Return the content of a COCO results file."""
    unused = "bbox" if iou_type == "segm" else "segmentation"  # pycocotools takes an object's area from the first
    return [
        {key: value for key, value in instance.items() if key != unused} | {"image_id": image_id}
        for image_id, _, instances in results
        for instance in instances
    ]


def _compute_class_scores(evaluation: COCOeval, category_ids: list[int]) -> dict[str, np.ndarray]:
    """Return each metric's values in the order of `category_ids`, with NaN for a class without objects."""
    order = np.searchsorted(evaluation.params.catIds, category_ids)
    precision = evaluation.eval["precision"][..., -1].mean(1)[:, order]  # IoU × class × (any, small, medium, large)
    scores = {
        "mAP": precision[..., 0].mean(0),
        "mAP_50": precision[0, :, 0],
        "mAP_75": precision[5, :, 0],
        **{f"mAP_{size}": precision[..., i].mean(0) for i, size in enumerate("sml", 1)},
        "AR": evaluation.eval["recall"][:, order, 0, -1].mean(0),
    }
    return {name: to_percent(values, values >= 0) for name, values in scores.items()}  # -1 marks no objects
