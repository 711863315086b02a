"""Standard MMEngine, MMDetection and MMSegmentation settings take effect through `tools/train.py`."""

import re
from pathlib import Path

import data_sets
import pytest
from runs import SHALLOW_FLAGS, read_json

from coatformer.cli import train_script

pytestmark = pytest.mark.slow

SHORT_RUN = ["--work-dir", "run", "--size", "64", "--epochs", "1", "--batch-size", "2", *SHALLOW_FLAGS]
HOOK_OPTIONS = [
    "default_hooks.logger.interval=1",
    "default_hooks.visualization.draw=True",
    "default_hooks.visualization.interval=1",
]


def assert_hooks_ran():
    assert re.search(r"\(train\).*\[ *1/\d+\]", Path("run/train.log").read_text(encoding="utf-8"))
    assert list(Path("run").rglob("vis_image/*.png"))


@pytest.mark.parametrize("data_flags", [[], ["--data", "data/coco"]], ids=["config_data", "data_flag"])
def test_detector_logs_draws_and_scores_each_class(cli, data_flags):
    data_sets.draw_shapes(Path("data/coco"), 4, 2, 64)
    options = ["val_evaluator.classwise=True", "model.test_cfg.rcnn.score_thr=0.0", "model.test_cfg.rpn.max_per_img=8"]
    if not data_flags:
        names = [entry["name"] for entry in read_json("data/coco/annotations/instances_val2017.json")["categories"]]
        options += [f"{split}_dataloader.dataset.metainfo.classes={','.join(names)}" for split in ("train", "val")]
    arguments = ["mask_rcnn_coatformer_n", *data_flags, *SHORT_RUN, *HOOK_OPTIONS, *options]
    status, _, error = cli(*arguments, entry=train_script)
    assert status == 0, error
    assert_hooks_ran()
    per_class = read_json("run/per_class.json")
    assert len(per_class) == 3 and all(scores.keys() >= {"bbox_mAP", "segm_mAP"} for scores in per_class.values())
    assert "| category " in Path("run/train.log").read_text(encoding="utf-8")  # CocoMetric's table


def test_segmenter_logs_draws_and_reports_the_requested_metric(cli):
    arguments = ["upernet_coatformer_n", "--data", data_sets.write_mask_directories("d"), *SHORT_RUN, *HOOK_OPTIONS]
    status, printed, error = cli(*arguments, "val_evaluator.iou_metrics=[mDice]", entry=train_script)
    assert status == 0, error
    assert_hooks_ran()
    assert "new key" not in printed
    assert "mmseg/mDice" in Path("run/train.log").read_text(encoding="utf-8")
    assert "mIoU" in read_json("run/metrics.json")


def test_classifier_accepts_a_transform_argument_that_the_recipe_omits(cli):
    arguments = ["classify_coatformer_n", "--data", data_sets.write_class_directories("d"), *SHORT_RUN]
    status, _, error = cli(*arguments, "train_dataloader.dataset.pipeline.0.vflip=0.5", entry=train_script)
    assert status == 0, error
    assert "'vflip': 0.5" in Path("run/config.py").read_text(encoding="utf-8")
