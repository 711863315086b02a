"""`--augment` replaces the augmentation of every task's training pipeline."""

from pathlib import Path

import data_sets
import numpy as np
import pytest
from mmengine.registry import DefaultScope
from runs import ROOT, SHALLOW, create_plan, train_classifier

from coatformer import api
from coatformer.engine.recipes import load_recipe
from coatformer.engine.runner import CoAtFormerRunner
from coatformer.openmmlab.configs import find_by_type


def build_training_set(kind, recipe, level):
    data = Path("d") if Path("d").exists() else data_sets.write_data_set_for_recipe(kind, "d")
    plan = create_plan(recipe, data=data, size=64, augment=level, weights="none", cfg_options=SHALLOW)
    plan.task.data.write_annotations(plan.dataset, Path("run/data"))
    with DefaultScope.overwrite_default_scope(plan.task.cfg.get("default_scope")):
        return CoAtFormerRunner.build_dataloader(plan.task.cfg.train_dataloader).dataset, plan.task.cfg


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "upernet"])
def test_variation_of_one_sample_grows_with_the_level(kind):
    """A segmenter's crop has a random position at every level."""
    variations = []
    for level in ("none", "light", "strong"):
        dataset, _ = build_training_set(kind, f"{kind}_coatformer_n", level)
        np.random.seed(0)
        variations.append(np.std([dataset[0]["inputs"].float().mean((1, 2)).numpy() for _ in range(40)], 0).mean())
    assert variations[0] < variations[1] < variations[2] and (kind == "upernet" or variations[0] < 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["rtmdet", "mask2former"])
def test_inputs_fit_the_fixed_size_to_which_a_head_pads(head):
    dataset, cfg = build_training_set("mask_rcnn", ROOT / f"configs/heads/{head}.py", "strong")
    (size,) = {step["size"] for step in find_by_type([cfg.train_dataloader, cfg.model], "Pad", "BatchFixedSizePad")}
    assert all(max(dataset[0]["inputs"].shape) <= max(size) for _ in range(20))
    assert not find_by_type([cfg.train_dataloader, cfg.get("custom_hooks")], "CachedMosaic", "CachedMixUp")


def test_level_none_turns_off_mixup_and_the_recipe_s_flips():
    for split in ("train", "val"):
        data_sets.write_class_directories(f"data/imagenet/{split}")
    for flips, expected in ((None, 0), ("horizontal", 0.5)):
        cfg = create_plan("classify_coatformer_t", augment="none", flips=flips).task.cfg
        assert (cfg.model.mixup, cfg.train_dataloader.dataset.pipeline[0].hflip) == (None, expected)


def test_invalid_level_and_conflicting_override_are_usage_errors():
    with pytest.raises(api.UsageError, match="--augment must be one of none, light, strong"):
        create_plan("classify_coatformer_n", augment="heavy")
    overrides = {"train_dataloader.dataset.pipeline.0.re_prob": 0.5}
    with pytest.raises(api.UsageError, match="both change the training pipeline"):
        create_plan(
            "classify_coatformer_n", data=data_sets.write_class_directories("d"), augment="light", cfg_options=overrides
        )


@pytest.mark.slow
def test_resumed_run_keeps_its_level():
    data_sets.write_class_directories("d")
    train_classifier(epochs=1, augment="strong", cfg_options=SHALLOW)
    train_classifier(epochs=1, resume=True, cfg_options=SHALLOW)
    assert load_recipe("run/config.py").train_dataloader.dataset.pipeline[0].re_prob == 0.25
