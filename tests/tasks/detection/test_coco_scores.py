"""`CocoScores` on constructed detections."""

import data_sets
import pytest

from coatformer.tasks.detection.metrics import CocoScores


def score_detections(boxes, detections, **options):
    objects = [dict(id=i, image_id=1, category_id=c, bbox=b, area=25, iscrowd=0) for i, (c, b) in enumerate(boxes, 1)]
    categories = [dict(id=1, name="a"), dict(id=2, name="b")]
    data_sets.save_json("truth.json", dict(images=[dict(id=1)], annotations=objects, categories=categories))
    metric = CocoScores("truth.json", ["bbox"], **options)
    metric.dataset_meta = {"classes": ["a", "b"]}
    metric.compute_metrics([(1, "1.png", [dict(category_id=c, bbox=b, score=s) for c, b, s in detections])])
    return metric.last_result


@pytest.mark.slow
def test_perfect_detections_above_100_objects_need_fit_to_crowds():
    boxes = [(1, [10 * i, 0, 5, 5]) for i in range(225)]
    detections = [(*box, 0.9) for box in boxes]
    assert score_detections(boxes, detections, fit_to_crowds=True).metrics["bbox_mAP"] == pytest.approx(100)
    assert score_detections(boxes, detections).metrics["bbox_mAP"] == pytest.approx(44.6, abs=0.1)


def test_thresholds_confusion_matrix_and_precision_recall_curve():
    a, b, c, elsewhere = ([10 * i, 0, 5, 5] for i in range(4))
    scores = score_detections([(1, a), (1, b), (2, c)], [(1, a, 0.4), (1, c, 0.35), (1, b, 0.3), (1, elsewhere, 0.1)])
    assert scores.thresholds == [pytest.approx(0.2), 0.5]
    assert scores.confusion == {(0, 0): 2, (1, 0): 1}
    assert scores.never_predicted == ["b"]
    assert {level: rest for level, *rest in scores.curve}[0.32] == pytest.approx([1 / 2, 1 / 3])
