"""The arguments that stock MMDetection and MMSegmentation configs pass to a backbone."""

import re
import warnings
from pathlib import Path

import pytest
import timm
import torch
from mmengine import ConfigDict
from mmengine.registry import MODELS, DefaultScope
from torch import nn

from coatformer.errors import UsageError
from coatformer.openmmlab.backbone import CoAtFormerBackbone

TINY = dict(model_name="coatformer_n", width=8, depths=(1, 1, 1, 1))
CHECKPOINT_CFG = dict(type="Pretrained", checkpoint="mine.pth")


@pytest.fixture
def state_dict():
    state_dict = timm.create_model(**TINY).state_dict()
    torch.save(state_dict, "mine.pth")
    return state_dict


def assert_loaded(backbone, state_dict):
    actual = backbone.net.state_dict()
    torch.testing.assert_close(actual, {key: state_dict[key] for key in actual}, rtol=0, atol=0)


def build_segmenter(pretrained, **backbone_kwargs):
    config = ConfigDict(
        type="EncoderDecoder",
        pretrained=pretrained,
        backbone=dict(type="CoAtFormerBackbone", **TINY, **backbone_kwargs),
        decode_head=dict(type="FCNHead", in_channels=64, channels=4, num_classes=3),
    )
    with DefaultScope.overwrite_default_scope("mmseg"):
        model = MODELS.build(config)
        model.init_weights()
    return model


@pytest.mark.slow
def test_first_documented_example_loads_pretrained_weights():
    page = (Path(__file__).parents[2] / "docs" / "openmmlab.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(model = .*?)```", page, re.DOTALL)[1], namespace)
    config = namespace["model"]["backbone"]
    del config["_delete_"]
    backbone = MODELS.build(config)
    backbone.init_weights()
    assert_loaded(backbone, timm.create_model(config["model_name"], pretrained=True).state_dict())


def test_mmseg_pretrained_loads_the_named_file(state_dict):
    assert_loaded(build_segmenter("mine.pth").backbone, state_dict)


@pytest.mark.parametrize("pretrained", ["missing.pth", "open-mmlab://resnet50_v1c"])
def test_mmseg_pretrained_that_cannot_be_opened_is_an_error(pretrained):
    with pytest.raises(UsageError, match=pretrained):
        build_segmenter(pretrained)


def test_init_cfg_overrides_only_an_inherited_url(state_dict):
    assert_loaded(build_segmenter("open-mmlab://resnet50_v1c", init_cfg=CHECKPOINT_CFG).backbone, state_dict)
    with pytest.raises(UsageError, match=r"other\.pth.*contradicts.*mine\.pth"):
        build_segmenter("other.pth", init_cfg=CHECKPOINT_CFG)


def test_list_as_init_cfg_applies_the_checkpoint_last(state_dict):
    constant_cfg = dict(type="Constant", layer="Conv2d", val=2.0)
    initialized = CoAtFormerBackbone(**TINY, init_cfg=[constant_cfg])
    loaded = CoAtFormerBackbone(**TINY, init_cfg=[CHECKPOINT_CFG, constant_cfg])
    for backbone in (initialized, loaded):
        backbone.init_weights()
    assert initialized.net.stem.first.conv.weight.eq(2).all()
    assert_loaded(loaded, state_dict)


@pytest.mark.parametrize(
    ("norm_cfg", "expected_type"),
    [
        (dict(type="BN", requires_grad=False), nn.BatchNorm2d),
        (dict(type="SyncBN", requires_grad=True), nn.SyncBatchNorm),
        (dict(type="GN", num_groups=2), nn.GroupNorm),
        (dict(type="LN"), timm.layers.LayerNorm2d),
    ],
)
def test_norm_cfg_act_cfg_and_in_channels(norm_cfg, expected_type):
    backbone = CoAtFormerBackbone(**TINY, norm_cfg=norm_cfg, act_cfg=dict(type="ReLU"), in_channels=5).train()
    norms = [
        module for name, module in backbone.net.named_modules() if name.endswith(".norm") and list(module.parameters())
    ]
    expected = (True, norm_cfg.get("requires_grad", True), True)
    assert {(isinstance(norm, expected_type), norm.weight.requires_grad, norm.training) for norm in norms} == {expected}
    assert isinstance(backbone.net.stem.act, nn.ReLU)
    assert backbone(torch.randn(2, 5, 64, 96))[-1].shape == (2, 64, 2, 3)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        (dict(norm_cfg=dict(type="Nonsense")), "Nonsense"),
        (dict(norm_cfg="BN"), "norm_cfg"),
        (dict(act_cfg=dict(type="Nonsense")), "Nonsense"),
        (dict(in_channels=1, in_chans=2), "contradicts"),
        (dict(init_cfg="mine.pth"), "init_cfg"),
        (dict(init_cfg=[CHECKPOINT_CFG, CHECKPOINT_CFG]), "exactly one"),
        (dict(init_cfg=dict(type="Pretrained")), "exactly one"),
    ],
)
def test_invalid_arguments_are_reported(kwargs, message):
    with pytest.raises(UsageError, match=message):
        CoAtFormerBackbone(**TINY, **kwargs)


@pytest.mark.parametrize("kwargs", [dict(frozen_stages=1), dict(norm_eval=True)], ids=str)
def test_freezing_warns_until_weights_are_loaded(kwargs):
    backbone, images = CoAtFormerBackbone(**TINY, **kwargs), torch.randn(2, 3, 64, 64)
    backbone.init_weights()
    with pytest.warns(UserWarning, match="random weights"):
        backbone(images)
    backbone.load_state_dict(backbone.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        backbone(images)
