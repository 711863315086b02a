"""Validation scores are reproduced from the model directory, and recomputed from what `predict` writes."""

import json
import shutil
from pathlib import Path

import data_sets
import numpy as np
import pytest
import timm
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from reference_metrics import compute_miou
from runs import read_json, train_classifier

from coatformer import api

pytestmark = pytest.mark.slow

KINDS = ["classify", "mask_rcnn", "cascade_mask_rcnn", "upernet"]
# Above any constant prediction, so that the comparisons below are not between two failures.
MIN_SCORES = {"top1": 90, "mIoU": 40, "bbox_mAP_50": 10, "segm_mAP_50": 10}


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_reproduces_validation_scores_from_the_model_directory(get_run, cli, kind):
    run = get_run(kind)
    detector_keys = [f"{t}_{name}" for t in ("bbox", "segm") for name in ("mAP", "mAP_50", "mAP_75", "mAP_s", "AR")]
    detector_keys += [f"{column}/{name}" for name in data_sets.NAMES for column in ("precision", "recall")]
    keys = {"classify": ["top1", "balanced_top1"], "upernet": ["mIoU"]}.get(kind, detector_keys)
    assert read_json(run.folder, "metrics.json") == run.metrics
    assert sorted(run.metrics) == sorted(keys)  # no top-5 of three classes
    assert all(run.metrics[name] > minimum for name, minimum in MIN_SCORES.items() if name in keys)
    shutil.copytree(run.folder / "model", "model")
    assert sorted(path.name for path in Path("model").iterdir()) == ["README.md", "config.json", "model.safetensors"]
    assert str(run.data.parent) not in Path("model/config.json").read_text()
    for model in ("model", run.folder / "best.pth"):
        status, printed, _ = cli("test", model, "--data", run.data, "--json")
        assert (status, json.loads(printed)) == (0, pytest.approx(run.metrics))


def test_top1_and_probabilities_match_predictions_and_timm(get_run):
    run = get_run("classify")
    validation_paths = [sample.path for sample in api.check(run.data).val]
    api.predict(run.folder, validation_paths, "out")
    records = read_json("out/predictions.json")
    assert 100 * np.mean([r["label"] == Path(r["file"]).parent.name for r in records]) == pytest.approx(
        run.metrics["top1"]
    )

    model = timm.create_model(f"local-dir:{run.folder / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for record in records:
        scores = model(transform(Image.open(record["file"]))[None]).softmax(1)[0].tolist()
        actual = {entry["label"]: entry["score"] for entry in [record, *record["runners_up"]]}
        assert actual == pytest.approx(dict(zip(model.pretrained_cfg["label_names"], scores, strict=True)), abs=1e-5)


@pytest.mark.parametrize("kind", ["mask_rcnn", "cascade_mask_rcnn"])
def test_map_matches_pycocotools_on_predictions(get_run, kind):
    run = get_run(kind)
    api.predict(run.folder, run.data / "val2017", "out", threshold=0)
    ground_truth = COCO(run.data / "annotations" / "instances_val2017.json")
    ground_truth.dataset["info"] = {}
    ids = {image["file_name"]: image["id"] for image in ground_truth.imgs.values()}
    results = [record | {"image_id": ids[Path(record["file"]).name]} for record in read_json("out/predictions.json")]
    assert all(record["label"] == ground_truth.cats[record["category_id"]]["name"] for record in results)
    for metric, unused_key in (("bbox", "segmentation"), ("segm", "bbox")):  # a detection's area is of either
        detections = [{key: value for key, value in record.items() if key != unused_key} for record in results]
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), metric)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        actual = [run.metrics[f"{metric}_{name}"] for name in ("mAP", "mAP_50", "mAP_75", "mAP_s", "AR")]
        assert actual == pytest.approx(100 * evaluation.stats[[0, 1, 2, 3, 8]])


def test_miou_matches_predicted_masks(get_run):
    run = get_run("upernet")
    api.predict(run.folder, [sample.path for sample in api.check(run.data, ignore_index=11).val], "out")
    records = read_json("out/predictions.json")
    predicted = np.stack([Image.open(Path("out", record["mask"])) for record in records])
    ground_truth = np.stack([Image.open(run.data / "masks" / Path(record["file"]).name) for record in records])
    assert compute_miou(predicted, ground_truth, (4, 9, 200)) == pytest.approx(run.metrics["mIoU"])
    assert run.metrics["mIoU"] > 50


def test_evaluation_reports_which_images_it_scores(get_run, cli):
    run = get_run("classify")
    assert "only its 6 held-out images" in cli("test", run.folder, "--data", run.data)[1]
    for name in ("x.png", "y.png"):
        data_sets.write_noise_image(f"other/Ünï/{name}")
    assert "Scoring all 2 images" in cli("test", run.folder, "--data", "other")[1]
    data_sets.write_noise_image("other/zebra/z.png")
    status, printed, _ = cli("test", run.folder, "--data", "other")
    assert status == 0 and "lacks these classes: zebra (1 image)" in printed
    shutil.rmtree("other/Ünï")
    status, _, error = cli("test", run.folder, "--data", "other")
    assert status == 2 and "'zebra'" in error


def test_added_image_does_not_move_training_images_into_evaluation():
    data_sets.write_class_directories("d", count=10)
    train_classifier(batch_size=8, epochs=1)
    data_sets.write_noise_image("d/cat/new.png")
    scores = api.evaluate("run", "d")
    assert len(scores.images) == 5 and "Left out: 16 images" in "".join(scores.notes)
