"""`--cfg-options` accepts every valid key, and reports keys that may have no effect."""

import copy
import functools
import inspect
import re

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from coatformer.engine.overrides import TOP_LEVEL_KEYS, apply_data_overrides, apply_overrides
from coatformer.engine.recipes import load_recipe
from coatformer.errors import UsageError

DETECTOR, SEGMENTER, CLASSIFIER = "mask_rcnn_coatformer_n", "upernet_coatformer_n", "classify_coatformer_n"
load_cached_recipe = functools.cache(load_recipe)


def override_recipe(recipe, options, own_data=False):
    cfg = copy.deepcopy(load_cached_recipe(recipe))
    apply_overrides(cfg, options, own_data)
    return cfg


def test_top_level_keys_include_all_that_the_runner_reads():
    keys = set(re.findall(r"\bcfg\.get\('(\w+)'", inspect.getsource(Runner)))
    assert len(keys) > 20 and keys <= TOP_LEVEL_KEYS


@pytest.mark.parametrize("own_data", [False, True])
@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        (DETECTOR, "val_evaluator.classwise"),
        (DETECTOR, "train_dataloader.dataset.filter_cfg.min_size"),
        (DETECTOR, "train_dataloader.pin_memory"),
        (DETECTOR, "model.neck.in_channels.0"),
        (DETECTOR, "optim_wrapper.clip_grad.max_norm"),
        (SEGMENTER, "optim_wrapper.dtype"),
        (CLASSIFIER, "train_dataloader.dataset.pipeline.0.vflip"),
    ],
)
def test_valid_key_is_applied_without_a_warning(recipe, key, own_data, caplog):
    node = override_recipe(recipe, {key: 7}, own_data)
    for name in key.split("."):
        node = node[int(name) if name.isdigit() else name]
    assert node == 7 and not caplog.records


@pytest.mark.parametrize(
    ("recipe", "name", "expected_type"),
    [
        (CLASSIFIER, "logger", "LoggerHook"),
        (DETECTOR, "visualization", "DetVisualizationHook"),
        (SEGMENTER, "visualization", "SegVisualizationHook"),
    ],
)
def test_default_hook_gets_its_type(recipe, name, expected_type):
    cfg = override_recipe(recipe, {f"default_hooks.{name}.interval": 1})
    assert cfg.default_hooks[name] == {"type": expected_type, "interval": 1}


def test_new_key_in_a_free_form_dict_is_named_with_the_nearest_known_key(caplog):
    cfg = override_recipe(DETECTOR, {"model.test_cfg.rcnn.max_per_image": 5})
    assert cfg.model.test_cfg.rcnn.max_per_image == 5
    assert re.search(r"'max_per_image' is a new key in rcnn.*Did you mean max_per_img\?", caplog.text)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("optim_wraper.optimizer.lr", "Did you mean optim_wrapper"),
        ("data_root", "nothing reads 'data_root'"),
        ("default_hooks.loger.interval", "Did you mean logger"),
        ("param_scheduler.9.end", r"cannot set param_scheduler\.9\.end"),
        ("randomness.seed.value", r"cannot set randomness\.seed\.value"),
        ("custom_imports.imports", "Failed to import missing"),
        ("val_dataloader.dataset.ann_file", "--data both specify"),
        ("val_evaluator.ann_file", "--data both specify"),
    ],
)
def test_invalid_key_is_a_usage_error(key, message):
    with pytest.raises(UsageError, match=message):
        override_recipe(DETECTOR, {key: "missing"}, own_data=True)


def test_dataset_and_evaluator_keys_are_applied_to_the_data_directory():
    metric = dict(type="CocoScores", ann_file="val.json", metric=["bbox"])
    cfg = Config(dict(default_scope="mmdet", train_dataloader=dict(dataset={}), val_evaluator=metric))
    apply_data_overrides(cfg, {"val_evaluator.classwise": True, "train_dataloader.dataset.dataset.indices": 4})
    assert cfg.val_evaluator == [metric, dict(type="CocoMetric", ann_file="val.json", metric=["bbox"], classwise=True)]
    assert cfg.train_dataloader.dataset == {"indices": 4}
