"""The backbone inside mmdet and mmseg: its stages, freezing, weights and optimizer groups."""

import argparse
import copy

import pytest
import timm
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, DefaultScope
from safetensors.torch import save_file
from torch import nn

from coatformer.engine.recipes import load_recipe
from coatformer.errors import UsageError
from coatformer.openmmlab.backbone import CoAtFormerBackbone
from coatformer.weights.store import open_model


def create_backbone(checkpoint=None, **options):
    init_cfg = checkpoint and dict(type="Pretrained", checkpoint=checkpoint)
    return CoAtFormerBackbone("coatformer_n", init_cfg=init_cfg, **options)


def create_detector(**config_overrides):
    cfg = load_recipe("mask_rcnn_coatformer_n")
    cfg.merge_from_dict(config_overrides)
    with DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(cfg.model)


def create_trained_state(**options):
    model = timm.create_model("coatformer_n", **options)
    model(torch.randn(2, 3, 32, 32))
    return model.state_dict()


@pytest.fixture(scope="module")
def trained_state():
    return create_trained_state()


def assert_loaded(adapter, state):
    actual = adapter.net.state_dict()
    torch.testing.assert_close(actual, {key: state[key] for key in actual}, rtol=0, atol=0)


@pytest.mark.parametrize("scope", ["mmdet", "mmseg"])
def test_four_stages_each_through_its_own_norm(scope):
    with DefaultScope.overwrite_default_scope(scope):
        adapter = MODELS.build(dict(type="CoAtFormerBackbone", model_name="coatformer_n")).eval()
    x = torch.randn(1, 3, 64, 96)
    stages = adapter.net.forward_intermediates(x, intermediates_only=True)
    expected = [nn.functional.layer_norm(s.movedim(1, -1), s.shape[1:2], eps=1e-6).movedim(-1, 1) for s in stages]
    torch.testing.assert_close(adapter(x), expected)
    assert [stage.shape[1:] for stage in expected] == [(32, 16, 24), (64, 8, 12), (128, 4, 6), (256, 2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "convnext_atto", "efficientnet_b0", "swin_tiny_patch4_window7_224"])
def test_other_timm_backbones(name):
    adapter = CoAtFormerBackbone(name)
    feature_maps = adapter(torch.randn(2, 3, 64, 96))
    assert [m.shape[1:] for m in feature_maps] == [(c, 16 >> i, 24 >> i) for i, c in enumerate(adapter.out_channels)]
    sum(m.square().mean() for m in feature_maps).backward()
    assert all(parameter.grad is not None for parameter in adapter.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(model_name="coatformer_x"), "Did you mean coatformer_"),
        (dict(model_name="vit_tiny_patch16_224"), "vit_tiny"),
        (dict(model_name="coatformer_n", frozen=1), "frozen"),
        (dict(model_name="coatformer_n", out_indices=(3, 4)), "out_indices"),
    ],
)
def test_unsuitable_backbones_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        CoAtFormerBackbone(**options)


@pytest.mark.slow
@pytest.mark.parametrize("sync", [False, True])
def test_frozen_stages_and_statistics_stay_frozen(sync):
    for options, frozen in ((dict(frozen_stages=2), ("stem", "stages.0", "stages.1")), (dict(norm_eval=True), ("",))):
        adapter = create_backbone(**options)
        adapter = (nn.SyncBatchNorm.convert_sync_batchnorm(adapter) if sync else adapter).eval().train()
        before = copy.deepcopy(dict(adapter.net.named_buffers()))
        adapter(torch.randn(2, 3, 64, 64))
        for name, buffer in adapter.net.named_buffers():
            assert torch.equal(buffer, before[name]) == (name.startswith(frozen) or name.endswith(".bound")), name
        for name, parameter in adapter.net.named_parameters():
            assert parameter.requires_grad == ("norm_eval" in options or not name.startswith(frozen))


@pytest.mark.slow
@pytest.mark.parametrize("options", [dict(out_indices=(0, 2)), dict(frozen_stages=1, with_cp=True)])
def test_no_unused_parameter_under_ddp(process_group, options):
    model = nn.parallel.DistributedDataParallel(create_backbone(**options))
    for _ in range(2):
        sum((stage * torch.randn_like(stage)).sum() for stage in model(torch.randn(2, 3, 64, 64))).backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.slow
def test_pruning_keeps_the_outputs(trained_state):
    torch.save(trained_state, "weights.pth")
    unpruned, pruned, x = (
        create_backbone("weights.pth"),
        create_backbone("weights.pth", out_indices=(1, 2)),
        torch.randn(1, 3, 64, 64),
    )
    for adapter in (unpruned, pruned):
        adapter.eval().init_weights()
    torch.testing.assert_close(pruned(x), unpruned(x)[1:3])


@pytest.mark.slow
def test_training_starts_from_the_loaded_values(trained_state):
    torch.save(trained_state, "weights.pth")
    model = create_detector(**{"model.backbone.init_cfg": dict(type="Pretrained", checkpoint="weights.pth")})
    model.init_weights()
    model.backbone.init_weights()
    assert_loaded(model.backbone, trained_state)

    model = create_detector()
    model.backbone.load_stored_model(open_model("weights.pth"))
    model.init_weights()
    assert_loaded(model.backbone, trained_state)


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model", "state_dict_ema", "model_ema", "ema_state_dict"])
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.backbone."])
def test_prefixes_and_wrappers(prefix, wrapper):
    sizes = dict(width=8, depths=(1, 0, 0, 1))
    trained_state = create_trained_state(**sizes)
    state = {prefix + key: value for key, value in trained_state.items()}
    torch.save({wrapper: state, "epoch": 3, "args": argparse.Namespace(lr=1)} if wrapper else state, "weights.pth")
    adapter = create_backbone(**sizes)
    line = adapter.load_stored_model(open_model("weights.pth"))
    assert_loaded(adapter, trained_state)
    assert f"Loaded {len(adapter.net.state_dict())} tensors from weights.pth" in line


@pytest.mark.slow
def test_averaged_weights_win_over_raw_ones(trained_state):
    raw = timm.create_model("coatformer_n").state_dict()
    for checkpoint in (
        {"state_dict": raw, "state_dict_ema": trained_state},
        {"state_dict": trained_state, "ema_state_dict": raw},
    ):
        torch.save(checkpoint, "weights.pth")
        torch.testing.assert_close(open_model("weights.pth").state_dict, dict(trained_state))


def test_safetensors_and_another_number_of_channels(trained_state):
    save_file(trained_state, "weights.safetensors")
    adapter = create_backbone("weights.safetensors", in_chans=1)
    adapter.init_weights()
    assert_loaded(
        adapter,
        trained_state | {"stem.first.conv.weight": trained_state["stem.first.conv.weight"].sum(1, keepdim=True)},
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(width=16), r"stem.first.conv.weight is \(8, 3, 3, 3\), not \(16, 3, 3, 3\)"),
        (dict(depths=(1, 2, 5, 1)), "missing: net.stages.2.blocks.5"),
        (dict(depths=(1, 2, 7, 1)), "unexpected: net.stages.2.blocks.6"),
    ],
)
def test_mismatch_error_names_the_key(options, message):
    torch.save(timm.create_model("coatformer_n", **options).state_dict(), "other.pth")
    with pytest.raises(UsageError, match=message):
        create_backbone("other.pth").init_weights()


@pytest.mark.slow
@pytest.mark.parametrize(("options", "head_lr"), [({}, 1), ({"head_lr_mult": 3}, 3)])
def test_layer_decay_and_weight_decay(options, head_lr):
    model = create_detector(**{"model.backbone.frozen_stages": 0})
    wrapper = dict(
        optimizer=dict(type="AdamW", lr=1.0, weight_decay=0.05),
        constructor="LayerDecayConstructor",
        paramwise_cfg=dict(layer_decay=0.5, **options),
    )
    groups = build_optim_wrapper(model, wrapper).optimizer.param_groups
    hyperparameters = {id(p): (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert sum(len(group["params"]) for group in groups) == sum(p.requires_grad for p in model.parameters())
    expected = {
        "rpn_head.rpn_conv.weight": (head_lr, 0.05),
        "rpn_head.rpn_conv.bias": (head_lr, 0),
        "backbone.norms.0.weight": (head_lr, 0),
        "backbone.net.stages.3.downsample.conv.weight": (0.5, 0.05),
        "backbone.net.stages.3.blocks.0.attention.branch.esa.global_token": (0.5, 0),
        "backbone.net.stages.2.blocks.5.ffn.scale": (0.25, 0),
        "backbone.net.stages.0.blocks.0.attention.branch.dca.adjacency": (0.5**10, 0.05),
    }
    assert {name: hyperparameters[id(model.get_parameter(name))] for name in expected} == expected
