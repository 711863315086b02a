"""Other heads of MMDetection and MMSegmentation: training with `--data`, evaluation, prediction and fine-tuning."""

import copy
import json
import statistics
from pathlib import Path

import data_sets
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from reference_metrics import compute_miou
from runs import HEAD_OVERRIDES, SHALLOW, read_json

from coatformer import api
from coatformer.engine.metrics import select_main_metrics

pytestmark = pytest.mark.slow

HEADS = Path(__file__).parents[2] / "configs" / "heads"
SEGMENTERS = ("segformer", "deeplabv3plus")
DETECTORS = sorted({path.stem for path in HEADS.glob("*.py")} - set(SEGMENTERS))
VAL_ANNOTATIONS = "d/annotations/instances_val2017.json"


def train_head(name, **options):
    if not Path("d").exists():
        data_sets.write_mask_directories("d") if name in SEGMENTERS else data_sets.write_shapes("d", 2, 2)
    overrides = SHALLOW | HEAD_OVERRIDES.get(name, {})
    return api.train(HEADS / f"{name}.py", data="d", size=64, epochs=1, cfg_options=overrides, **options)


def run_evaluation(cli):
    status, printed, error = cli("test", "run", "--data", "d", "--config", "run/config.py", "--json")
    assert status == 0, error
    return json.loads(printed)


def run_prediction(cli, inputs):
    status, _, error = cli("predict", "run", inputs, "--out", "out", "--config", "run/config.py", "--threshold", 0)
    assert status == 0, error
    return read_json("out/predictions.json")


def write_pseudo_labels(records):
    """One epoch finds no true object. With some predictions as the ground truth, AP is neither 0 nor 100."""
    content = read_json(VAL_ANNOTATIONS)
    candidates = [record for record in records if min(record["bbox"][2:]) >= 2]
    category_id = statistics.mode(record["category_id"] for record in candidates)  # AP ranks within one class
    candidates = [record for record in candidates if record["category_id"] == category_id]
    candidates.sort(key=lambda record: -record["score"])
    content["annotations"] = [
        {key: record[key] for key in ("image_id", "category_id", "bbox", "segmentation") if key in record}
        | dict(id=index, iscrowd=0, area=record["bbox"][2] * record["bbox"][3])
        for index, record in enumerate(candidates[1:12:2], 1)
    ]
    data_sets.save_json(VAL_ANNOTATIONS, content | {"info": {}})


def compute_coco_ap(records, iou_type):
    ground_truth = COCO()
    ground_truth.dataset = read_json(VAL_ANNOTATIONS)
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(records)), iou_type)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[0]


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_scores_match_pycocotools_on_its_predictions(cli, name):
    run = train_head(name, work_dir="run")
    records = run_prediction(cli, "d/val2017")
    assert {record["label"] for record in records} <= set(data_sets.NAMES)
    has_masks = name == "mask2former"
    assert ("segmentation" in records[0]) == ("segm_mAP" in run.metrics) == has_masks
    write_pseudo_labels(records)
    metrics, iou_type = run_evaluation(cli), "segm" if has_masks else "bbox"
    expected = compute_coco_ap(records, iou_type)
    assert 1 < expected < 99 and select_main_metrics(metrics).keys() == select_main_metrics(run.metrics).keys()
    assert metrics[f"{iou_type}_mAP"] == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("name", SEGMENTERS)
def test_segmenter_scores_match_its_predicted_masks(cli, name):
    run = train_head(name, work_dir="run")
    assert run_evaluation(cli) == pytest.approx(run.metrics)
    (sample,) = api.check("d").val
    (record,) = run_prediction(cli, sample.path)
    predicted, ground_truth = (np.asarray(Image.open(path)) for path in (Path("out", record["mask"]), sample.mask))
    assert run.metrics["mIoU"] == pytest.approx(compute_miou(predicted, ground_truth, (0, 1, 2)))
    (record,) = run_prediction(cli, data_sets.write_noise_image("wide.png", (90, 60)))
    assert Image.open(Path("out", record["mask"])).size == (90, 60)


def test_all_heads_are_documented():
    page = (HEADS.parents[1] / "docs" / "openmmlab.md").read_text(encoding="utf-8")
    assert DETECTORS and [name for name in (*DETECTORS, *SEGMENTERS) if f"`{name}.py`" not in page] == []


def test_saved_config_is_not_executed_implicitly_and_run_initializes_another(cli, caplog):
    caplog.set_level("INFO", "coatformer")
    train_head("retinanet", work_dir="run")
    Path("run/config.py").write_text("open('ran', 'w')")
    status, _, error = cli("predict", "run", "d/val2017", "--out", "out")
    assert status == 2 and "--config" in error
    train_head("retinanet", weights="run", work_dir="again")
    assert "Loaded" in caplog.text and "anew" not in caplog.text
    train_head("fcos", weights="run", work_dir="other")
    assert "the backbone alone" in caplog.text and not Path("ran").exists()
