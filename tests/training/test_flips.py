"""A flip may change a label, so `--data` has none by default."""

import shutil
from pathlib import Path

import data_sets
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import TRANSFORMS, DefaultScope
from PIL import Image
from runs import STORED, create_plan, train_classifier

from coatformer import api
from coatformer.openmmlab.configs import find_by_type

EXPECTED_CORNERS = {None: {0}, "none": {0}, "horizontal": {0, 1}, "vertical": {0, 2}, "both": {0, 1, 2, 3}}


def sample_bright_corners(cfg):
    """Return the quadrants, from 0 to 3 in reading order, to which the flips move the top left one."""
    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[:16, :16] = 255
    (step,) = find_by_type(cfg.train_dataloader, "RandomFlip", "TimmTransform")
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        transform = TRANSFORMS.build(step)
    np.random.seed(0)
    corners = set()
    for _ in range(40):
        result = transform({"img": pixels, "image": Image.fromarray(pixels), "seg_fields": []})
        image = result["inputs"][0].numpy() if "inputs" in result else result["img"][..., 0]
        corners.add(int(image[[0, 0, -1, -1], [0, -1, 0, -1]].argmax()))
    return corners


def read_hflip(work_dir):
    return Config.fromfile(Path(work_dir, "config.py")).train_dataloader.dataset.pipeline[0].get("hflip", 0.5)


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "upernet"])
@pytest.mark.parametrize("flips", [None, "vertical", "both"])
def test_pipeline_applies_only_the_requested_flips(kind, flips):
    plan = create_plan(f"{kind}_coatformer_n", data=data_sets.write_data_set_for_recipe(kind, "d"), flips=flips)
    assert sample_bright_corners(plan.task.cfg) == EXPECTED_CORNERS[flips]
    assert any("Flips are off" in line for line in plan.decisions) == (flips is None)


def test_configured_flips_are_kept_and_conflict_with_the_option():
    options = dict(data=data_sets.write_shapes("d"), cfg_options={"train_dataloader.dataset.pipeline.3.prob": 1.0})
    assert sample_bright_corners(create_plan("mask_rcnn_coatformer_n", **options).task.cfg) == {1}
    with pytest.raises(api.UsageError, match="both specify the flips"):
        create_plan("mask_rcnn_coatformer_n", flips="none", **options)
    with pytest.raises(api.UsageError, match="--flips must be"):
        create_plan("mask_rcnn_coatformer_n", flips="diagonal")


def test_distillation_of_a_trained_classifier_mirrors_nothing():
    teacher = {"model.teacher.model_name": str(STORED / "classify"), "model.graft_crops": 0}
    cfg = create_plan("distill_coatformer_n", data=STORED / "data", cfg_options=teacher).task.cfg
    assert cfg.train_dataloader.dataset.pipeline[0].hflip == 0 and cfg.model.mirror_reuses is False


@pytest.mark.slow
def test_resumed_run_keeps_its_flips():
    shutil.copytree(STORED.parent / "format_2/run", "run")
    tiny = {"model.backbone.width": 4}
    train_classifier(data=STORED.parent / "format_2/data", resume=True, cfg_options=tiny)
    assert read_hflip("run") == 0.5
    checkpoint = torch.load("run/epoch_2.pth", weights_only=False)
    assert checkpoint["meta"]["flips"] is None

    data_sets.write_class_directories("d")
    train_classifier(work_dir="new", epochs=1, flips="vertical")
    train_classifier(work_dir="new", resume=True)
    assert read_hflip("new") == 0 and "'vflip': 0.5" in Path("new/config.py").read_text()
