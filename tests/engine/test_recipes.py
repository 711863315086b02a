"""Every recipe builds, and has the settings of the configs that the paper cites."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from runs import build_on_meta_device

from coatformer.data.description import Labels
from coatformer.engine.recipes import list_recipes, load_recipe
from coatformer.openmmlab.configs import iter_dicts
from coatformer.tasks.loading import load_stored_task, load_task
from coatformer.weights.spec import ModelSpec
from coatformer.weights.store import StoredModel

KINDS = ("classify", "mask_rcnn", "cascade_mask_rcnn", "upernet")


def test_head_config_resolves_by_name():
    assert load_task("heads/fcos").cfg.model.type == load_task("configs/heads/fcos.py").cfg.model.type == "FCOS"


def test_recipes_cover_every_kind_and_size():
    expected = [f"{kind}_coatformer_{size}" for kind, size in itertools.product([*KINDS, "distill"], "ntsbl")]
    expected += ["classify_coatformer_l_in22k", "classify_coatformer_l_384"]
    assert list_recipes() == sorted(
        [*expected, *(f"distill_coatformer_{name}" for name in ("n_cpu", "t_cpu", "t_whole_cpu", "t_gpu"))]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in list_recipes() if name.startswith(KINDS)])
def test_recipe_builds_and_round_trips_through_model_spec(name):
    task = load_task(name)
    cfg = task.cfg
    assert cfg.model.backbone.model_name in name
    written = cfg.model.to_dict()
    task.config.adapt_to_backbone()
    assert cfg.model.to_dict() == written  # the heads' widths were the backbone's already
    model = build_on_meta_device(cfg)
    cfg.optim_wrapper.optimizer.type = "AdamW"  # the fused kernel of the n recipes has no meta device
    assert build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups

    count = next(sub_config["num_classes"] for sub_config in iter_dicts(cfg.model) if "num_classes" in sub_config)
    text = json.dumps(task.config.create_spec(Labels(list(map(str, range(count))), list(range(count)))).to_json())
    assert '"type"' not in text and "/" not in text
    rebuilt = build_on_meta_device(
        load_stored_task(StoredModel(name, {}, ModelSpec.from_json(json.loads(text), name))).cfg
    )
    assert [(k, v.shape) for k, v in rebuilt.state_dict().items()] == [
        (k, v.shape) for k, v in model.state_dict().items()
    ]


@pytest.mark.parametrize(
    ("kind", "length", "batch", "learning_rate", "decay", "layer_decay", "drop_path"),
    [
        ("classify", 300, 1024, 1e-3, 0.05, (1, 1, 1), (0.2, 0.3, 0.5)),
        ("mask_rcnn", 36, 16, 1e-4, 0.05, (0.95,) * 3, (0.4,) * 3),
        ("cascade_mask_rcnn", 36, 16, 2e-4, 0.05, (0.7, 0.7, 0.8), (0.4, 0.6, 0.7)),
        ("upernet", 160_000, 16, 6e-5, 0.01, (1, 1, 1), (0.3,) * 3),
    ],
)
def test_recipe_has_published_hyperparameters(kind, length, batch, learning_rate, decay, layer_decay, drop_path):
    for i, size in enumerate("tsb"):
        cfg = load_recipe(f"{kind}_coatformer_{size}")
        assert (cfg.train_cfg.get("max_epochs") or cfg.train_cfg.max_iters) == length
        assert cfg.auto_scale_lr.base_batch_size == batch
        assert cfg.optim_wrapper.optimizer == dict(type="AdamW", lr=learning_rate, weight_decay=decay)
        assert cfg.optim_wrapper.paramwise_cfg.layer_decay == layer_decay[i]
        assert cfg.model.backbone.drop_path_rate == drop_path[i]


def flatten_config(value, path=""):
    if isinstance(value, list | tuple) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path[1:]: list(value) if isinstance(value, tuple) else value}
    return {
        k: v
        for key, item in value.items()
        if key != "_scope_"
        for k, v in flatten_config(item, f"{path}.{key}").items()
    }


CONVNEXT = "mmdet::convnext/{}_convnext-{}-p4-w7_fpn_{}amp-ms-crop-3x_coco.py"
SWIN = "mmseg::swin/swin-{}-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py"
CITED = {
    "mask_rcnn_coatformer_t": CONVNEXT.format("mask-rcnn", "t", ""),
    "cascade_mask_rcnn_coatformer_t": CONVNEXT.format("cascade-mask-rcnn", "t", "4conv1fc-giou_"),
    "cascade_mask_rcnn_coatformer_s": CONVNEXT.format("cascade-mask-rcnn", "s", "4conv1fc-giou_"),
} | {f"upernet_coatformer_{size[0]}": SWIN.format(size) for size in ("tiny", "small", "base")}
COMPARED_KEYS = (
    "model",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "train_dataloader",
    "val_dataloader",
    "val_evaluator",
)
# The backbone and its widths, mixed precision, and the optimizer groups, which the next test compares.
OVERRIDDEN_KEYS = (
    r"model\.backbone\.(?!drop_path)|model\.\w+\.in_channels|optim_wrapper\.(type|constructor|paramwise_cfg)"
)
DEFAULTS = {"betas": [0.9, 0.999], "requires_grad": True, "begin": 0, "end": 36, "eta_min": 0}


def load_cited_config(name):
    package, _, path = CITED[name].partition("::")
    root = Path(importlib.util.find_spec(package).origin).parent
    return Config.fromfile(root / ".mim" / "configs" / path, import_custom_modules=False)


@pytest.mark.parametrize("name", CITED)
def test_recipe_equals_cited_config(name):
    actual, expected = (
        flatten_config({key: cfg.to_dict()[key] for key in COMPARED_KEYS})
        for cfg in (load_recipe(name), load_cited_config(name))
    )
    keys = [key for key in actual | expected if not re.match(OVERRIDDEN_KEYS, key)]
    actual, expected = (
        {key: side.get(key, DEFAULTS.get(key.split(".")[-1])) for key in keys} for side in (actual, expected)
    )
    assert len(keys) > 70 and actual == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CITED if "rcnn" in name])
def test_layer_decay_matches_mmdet_convnext(name):
    from mmdet.engine.optimizers.layer_decay_optimizer_constructor import get_layer_id_for_convnext

    cfg, cited_wrapper = load_recipe(name), load_cited_config(name).optim_wrapper
    model, paramwise_cfg = build_on_meta_device(cfg), cited_wrapper.paramwise_cfg
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    learning_rates = {id(parameter): group["lr"] for group in groups for parameter in group["params"]}
    depth = 3 * (paramwise_cfg.num_layers - 3)  # of ConvNeXt's third stage. CoAtFormer has 12 blocks.
    convnext_names = {"stem": "downsample_layers.0", "stages.0": "stages.0.0", "stages.1": "stages.1.0"}
    convnext_names |= {"stages.2.downsample": "downsample_layers.2", "stages.3": "stages.3.0"}
    convnext_names |= {f"stages.2.blocks.{i}": f"stages.2.{i * depth // 12}" for i in range(12)}
    for module_name, convnext_name in convnext_names.items():
        layer = get_layer_id_for_convnext(f"backbone.{convnext_name}.weight", paramwise_cfg.num_layers)
        expected = cited_wrapper.optimizer.lr * paramwise_cfg.decay_rate ** (paramwise_cfg.num_layers + 1 - layer)
        for parameter in model.backbone.net.get_submodule(module_name).parameters():
            assert learning_rates[id(parameter)] == pytest.approx(expected), module_name
    assert learning_rates[id(model.rpn_head.rpn_conv.weight)] == cited_wrapper.optimizer.lr
