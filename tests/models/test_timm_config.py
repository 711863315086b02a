"""`timm.create_model`: the config that a name resolves to, the source of the weights, and timm's usual keywords."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import timm
import torch
from runs import STORED
from safetensors.torch import load_file, save_file
from timm.layers import LayerNorm2d
from torch import nn

import coatformer
from coatformer.models import VARIANTS
from coatformer.openmmlab.backbone import CoAtFormerBackbone
from coatformer.weights.store import open_model

TINY = dict(width=8, depths=(1, 1, 1, 1))


@pytest.mark.parametrize("name", VARIANTS)
def test_random_weights_get_the_default_config_without_its_tag(name):
    expected = timm.get_pretrained_cfg(name).to_dict(remove_source=True)
    del expected["tag"]
    assert timm.create_model(name, device="meta", **TINY).pretrained_cfg == expected


@pytest.mark.slow
def test_only_our_weights_pass_on_their_terms():
    torch.save(timm.create_model("coatformer_n", **TINY).state_dict(), "foreign.pth")
    models = {
        "bundled": timm.create_model("coatformer_n", pretrained=True),
        "random": timm.create_model("coatformer_n", **TINY),
        "foreign": timm.create_model("coatformer_n", True, pretrained_cfg_overlay={"file": "foreign.pth"}, **TINY),
    }
    for directory, model in models.items():
        timm.models._hub.save_for_hf(model, directory, safe_serialization=True)
    sources = {directory: open_model(directory).spec.origin.sources for directory in models}
    default_name = f"coatformer_n.{timm.get_pretrained_cfg('coatformer_n').tag}"
    assert sources == {"bundled": [default_name], "random": [], "foreign": []}


@pytest.mark.parametrize("kwargs", [dict(pretrained=True), dict(pretrained=True, features_only=True), TINY], ids=str)
def test_pickled_model_holds_no_installation_path(kwargs):
    package_directory = bytes(Path(coatformer.__file__).parent)
    assert package_directory not in pickle.dumps(timm.create_model("coatformer_n", **kwargs))


def test_hub_overlay_overrides_the_bundled_file(monkeypatch):
    expected = timm.create_model("coatformer_n", **TINY).state_dict()
    repositories = {"me/model": expected}
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda name, **_: repositories[name])
    for name in ("coatformer_n", *timm.list_pretrained("coatformer_n*")):
        model = timm.create_model(
            name, True, pretrained_cfg_overlay={"hf_hub_id": "me/model", "num_classes": 1000}, **TINY
        )
        torch.testing.assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("format_name", ["format_1", "format_2"])
@pytest.mark.parametrize("kind", ["mask_rcnn", "upernet"])
def test_stored_detector_or_segmenter_opens_as_its_backbone(kind, format_name):
    directory, images = STORED.parent / format_name / kind, torch.randn(1, 3, 64, 64)
    stored = open_model(directory)
    backbone = CoAtFormerBackbone(stored.spec.architecture, **stored.spec.model_args).eval()
    backbone.load_stored_model(stored)
    expected = backbone.net.forward_intermediates(images, intermediates_only=True)
    features = timm.create_model(f"local-dir:{directory}", pretrained=True, features_only=True).eval()
    torch.testing.assert_close(features(images), expected)
    assert features.pretrained_cfg["mean"] == pytest.approx(timm.data.IMAGENET_DEFAULT_MEAN)
    classifier = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=5).eval()
    torch.testing.assert_close(classifier.forward_intermediates(images, intermediates_only=True), expected)
    assert classifier(images).shape == (1, 5)


def test_detector_without_the_last_stage_opens_without_it():
    directory = Path(shutil.copytree(STORED.parent / "format_2" / "mask_rcnn", "model"))
    config = json.loads((directory / "config.json").read_bytes())
    config["model_args"]["out_indices"] = [1, 2]
    (directory / "config.json").write_text(json.dumps(config))
    state_dict = load_file(directory / "model.safetensors")
    save_file(
        {key: x.clone() for key, x in state_dict.items() if "stages.3" not in key}, directory / "model.safetensors"
    )
    model = timm.create_model("local-dir:model", pretrained=True, features_only=True)
    assert model.feature_info.reduction() == [4, 8, 16]


@pytest.mark.parametrize(
    ("norm_layer", "expected_type"),
    [("layernorm", LayerNorm2d), ("groupnorm1", timm.layers.GroupNorm1), (nn.SyncBatchNorm, nn.SyncBatchNorm)],
)
def test_norm_layer_and_act_layer_replace_every_such_layer(norm_layer, expected_type):
    default = timm.create_model("coatformer_n", **TINY)
    kwargs = dict(norm_layer=norm_layer, act_layer="relu", img_size=64, dtype=torch.float64)
    model, images = timm.create_model("coatformer_n", **kwargs, **TINY).eval(), torch.randn(2, 3, 48, 80).double()
    replacements = {nn.BatchNorm2d: expected_type, nn.GELU: nn.ReLU}
    expected_types = [replacements.get(type(module), type(module)) for module in default.modules()]
    assert [type(module) for module in model.modules()] == expected_types
    torch.testing.assert_close(timm.utils.reparameterize_model(model)(images), model(images))


@pytest.mark.parametrize("keyword", ["norm_layer", "act_layer"])
def test_unknown_layer_name_is_reported(keyword):
    with pytest.raises(ValueError, match="named 'nonsense'"):
        timm.create_model("coatformer_n", **{keyword: "nonsense"}, **TINY)


def test_config_of_a_pretrained_model_loads_the_same_weights():
    expected = timm.create_model("coatformer_n", pretrained=True)
    actual = timm.create_model("coatformer_n", pretrained=True, pretrained_cfg=expected.pretrained_cfg)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_loading_only_parameters_keeps_the_bounds_of_a_model_without_batch_norm():
    model = timm.create_model("coatformer_n", norm_layer=LayerNorm2d, **TINY)
    missing_keys = model.load_state_dict(dict(model.named_parameters()), strict=False).missing_keys
    assert len(missing_keys) == 4 and all(model.get_buffer(key).eq(1).all() for key in missing_keys)


def test_folding_under_autocast_keeps_float32():
    model, images = timm.create_model("coatformer_n", **TINY).eval(), torch.randn(1, 3, 32, 32)
    with torch.autocast("cpu"):
        folded = timm.utils.reparameterize_model(model)
    torch.testing.assert_close(folded(images), model(images), atol=1e-4, rtol=1e-4)
