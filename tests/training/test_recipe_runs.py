"""Recipes run end to end, with and without `--data`."""

from pathlib import Path

import data_sets
import pytest
from mmengine.config import Config
from runs import FEW_BOXES, SHALLOW, read_json
from safetensors.torch import load_file

from coatformer import api

pytestmark = pytest.mark.slow


@pytest.fixture
def data():
    return data_sets.write_class_directories("d")


@pytest.mark.parametrize("batch_size", [7, 500])
def test_mixup_accepts_odd_batches_and_remainder_of_one(data, batch_size):
    run = api.train("classify_coatformer_t", data="d", size=32, epochs=1, batch_size=batch_size, cfg_options=SHALLOW)
    assert list(run.metrics) == ["top1", "balanced_top1"]


def test_box_labels_train_box_only_detector_and_no_detections_score_zero():
    for path in data_sets.write_shapes("d").glob("annotations/*.json"):
        content = read_json(path)
        content["annotations"] = [a | {"segmentation": []} for a in content["annotations"] if a["image_id"] > 2]
        data_sets.save_json(path, content)
    options = SHALLOW | FEW_BOXES | {"model.test_cfg.rcnn.score_thr": 1.0}
    run = api.train("cascade_mask_rcnn_coatformer_n", data="d", size=64, epochs=1, cfg_options=options)
    assert run.metrics == api.evaluate(run.folder, "d").metrics
    assert {"bbox_mAP", "bbox_mAP_50", "bbox_AR"} <= run.metrics.keys() and set(run.metrics.values()) == {0}
    assert not any("segm" in name for name in run.metrics)
    assert api.evaluate(run.folder, config=run.folder / "config.py", tta=True).metrics == run.metrics
    assert not any("mask_head" in key for key in load_file(run.folder / "model/model.safetensors"))


def test_recipe_runs_unchanged_without_data_option():
    data_sets.write_class_directories("data/imagenet/train")
    data_sets.write_class_directories("data/imagenet/val")
    options = SHALLOW | {"auto_scale_lr.base_batch_size": 4}
    run = api.train("classify_coatformer_t", size=32, epochs=1, batch_size=2, cfg_options=options)
    cfg = Config.fromfile(run.folder / "config.py")
    again = api.train(run.folder / "config.py", work_dir="again")
    assert Config.fromfile(again.folder / "config.py").param_scheduler == cfg.param_scheduler
    assert (cfg.optim_wrapper.accumulative_counts, cfg.optim_wrapper.optimizer.lr) == (2, 1e-3)
    assert api.evaluate(run.folder, "data/imagenet").metrics == run.metrics


def test_mask_rcnn_recipe_runs_on_coco_sample(shared):
    Path("data").mkdir()
    Path("data/coco").symlink_to(shared / "coco-sample")
    subsets = {f"{split}_dataloader.dataset.indices": 12 for split in ("train", "val")}
    run = api.train("mask_rcnn_coatformer_n", size=64, epochs=1, cfg_options=SHALLOW | FEW_BOXES | subsets)
    config = read_json(run.folder, "model/config.json")
    assert (config["label_names"][-1], config["label_values"][-1]) == ("toothbrush", 90)
    assert sum("/" not in name for name in run.metrics) == 14
