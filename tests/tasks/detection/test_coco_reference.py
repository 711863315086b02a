"""`CocoScores` against pycocotools' own summary, on random boxes of all sizes."""

import copy
from types import SimpleNamespace

import data_sets
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from coatformer.data.description import Labels
from coatformer.tasks.detection.metrics import CocoScores

CATEGORY_IDS = {"b": 9, "a": 2, "absent": 5}


def create_images(count=8):
    """Each image is its annotations and its detections."""
    rng, images = np.random.default_rng(0), []
    for _ in range(count):
        annotations, detections = [], []
        for _ in range(rng.integers(0, 7)):
            box = np.append(rng.uniform(0, 300, 2), rng.choice([20, 60, 150]) * rng.uniform(0.8, 1.2, 2))
            category_id, is_crowd = int(rng.choice([9, 2])), int(rng.random() < 0.1)
            annotations.append(dict(category_id=category_id, bbox=list(box), area=box[2] * box[3], iscrowd=is_crowd))
            for _ in range(rng.integers(0, 3)):
                predicted = category_id if rng.random() < 0.8 else int(rng.choice([9, 2, 5]))
                noisy_box = box + 0.08 * box[2] * rng.normal(size=4)
                detections.append(dict(category_id=predicted, bbox=list(noisy_box), score=rng.random()))
        images.append((annotations, detections))
    return images


def write_ground_truth(images):
    objects = [item | {"image_id": -i} for i, (annotations, _) in enumerate(images, 1) for item in annotations]
    content = dict(
        info={},
        images=[dict(id=-i) for i in range(1, len(images) + 1)],  # pycocotools sorts them the other way
        annotations=[item | {"id": i} for i, item in enumerate(objects, 1)],
        categories=[dict(id=i, name=name) for name, i in CATEGORY_IDS.items()],
    )
    data_sets.save_json("truth.json", content)
    return "truth.json"


def run_pycocotools(images, **params):
    ground_truth = COCO(write_ground_truth(images))
    results = [item | {"image_id": -i} for i, (_, detections) in enumerate(images, 1) for item in detections]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    vars(evaluation.params).update(params)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


def run_metric(images, thresholds=None):
    metric = CocoScores(write_ground_truth(images), ["bbox"])
    metric.dataset_meta = {"classes": list(CATEGORY_IDS)}
    metric.spec = thresholds and SimpleNamespace(labels=Labels(list(CATEGORY_IDS)), thresholds=thresholds)
    metric.compute_metrics([(-i, f"{i}.png", copy.deepcopy(image[1])) for i, image in enumerate(images, 1)])
    return metric


def test_overall_and_class_scores_match_pycocotools():
    images = create_images()
    result = run_metric(images).last_result
    actual = [result.metrics[f"bbox_{name}"] for name in ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l", "AR")]
    assert actual == pytest.approx(100 * run_pycocotools(images).stats[[0, 1, 2, 3, 4, 5, 8]])
    assert len(set(actual)) == 7 and min(actual) > 0
    for name in ("a", "b"):
        actual = [result.per_class[name][f"bbox_{column}"] for column in ("mAP", "mAP_50", "mAP_75")]
        assert actual == pytest.approx(100 * run_pycocotools(images, catIds=[CATEGORY_IDS[name]]).stats[:3])
    assert set(result.per_class["absent"].values()) == {0, None}


def test_precision_and_recall_are_at_the_stored_thresholds():
    images, thresholds = create_images(), [0.3, 0.6, 0.5]
    result = run_metric(images, thresholds).last_result
    assert result.thresholds == thresholds
    for name, threshold in zip("ba", thresholds, strict=False):
        evaluation = run_pycocotools(images, catIds=[CATEGORY_IDS[name]])
        entries = [entry for entry in evaluation.evalImgs[: len(images)] if entry]
        scores, matches, is_ignored, is_crowd = (
            np.concatenate([np.atleast_2d(entry[key])[0] for entry in entries])
            for key in ("dtScores", "dtMatches", "dtIgnore", "gtIgnore")
        )
        is_matched = matches[(scores >= threshold) & (is_ignored == 0)] > 0
        expected = pytest.approx([100 * is_matched.mean(), 100 * is_matched.sum() / (is_crowd == 0).sum()])
        assert [result.metrics[f"precision/{name}"], result.metrics[f"recall/{name}"]] == expected
        assert [result.per_class[name]["precision"], result.per_class[name]["recall"]] == expected


@pytest.mark.parametrize("weights", [[1] * 8, [3, 0, 1, 0, 2, 0, 1, 1], [0, 2, 0, 4, 0, 1, 1, 0]])
def test_resampled_ap_matches_pycocotools_on_repeated_images(weights):
    images = create_images()
    repeated = [copy.deepcopy(image) for image, weight in zip(images, weights, strict=True) for _ in range(weight)]
    overall, first_class, *_ = run_metric(images).create_scorer("bbox_mAP")(np.array(weights))
    assert overall == pytest.approx(100 * run_pycocotools(repeated).stats[0])
    assert first_class == pytest.approx(100 * run_pycocotools(repeated, catIds=[9]).stats[0])
