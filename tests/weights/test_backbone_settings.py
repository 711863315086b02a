"""A model with other layers or another channel order is stored, reopened and exported as it was trained."""

import json
from pathlib import Path

import data_sets
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from runs import SHALLOW, STORED, create_plan, read_json

from coatformer import api
from coatformer.inference.model import load_inference_model
from coatformer.weights.spec import ModelSpec
from coatformer.weights.store import open_model

LAYERS = {
    "model.backbone.norm_cfg": dict(type="GN", num_groups=2),
    "model.backbone.act_cfg": dict(type="ReLU"),
    "model.backbone.in_channels": 3,
    "model.backbone.adaptive_dropout": True,
}


def train_segmenter(cfg_options, **options):
    options = dict(data=data_sets.write_mask_directories("d"), size=32, epochs=1, work_dir="run") | options
    return api.train("upernet_coatformer_n", cfg_options=SHALLOW | cfg_options, **options)


@pytest.mark.slow
def test_model_with_other_layers_reopens():
    run = train_segmenter(LAYERS)
    backbone = load_inference_model(open_model("run/model"), device="cpu").backbone
    layer_types = {type(module).__name__ for module in backbone.modules()}
    assert {"GroupNorm", "ReLU", "StandoutMlp"} <= layer_types and "BatchNorm2d" not in layer_types
    assert api.evaluate("run/model", "d").metrics == pytest.approx(run.metrics, abs=0.1)


def test_three_input_channels_keep_the_pretrained_weights():
    options = {"model.backbone.in_channels": 3, "model.backbone.norm_cfg": dict(type="SyncBN")}
    plan = create_plan("upernet_coatformer_n", data=data_sets.write_mask_directories("d"), cfg_options=options)
    assert plan.initial_weights.uri.startswith("coatformer_n.")


@pytest.mark.parametrize("layer", [dict(type="mmdet.Other"), dict(type="GN", _scope_="a"), dict(type="GN", a="b/c")])
def test_layer_config_can_name_no_other_code(layer):
    content = read_json(STORED / "upernet/config.json")
    content["model_args"]["norm_cfg"] = layer
    with pytest.raises(api.UsageError, match="does not describe a model"):
        ModelSpec.from_json(content, "config.json")


@pytest.mark.slow
def test_bgr_model_resumes_and_is_exported_for_rgb_without_image_hashes():
    bgr = {"model.data_preprocessor.bgr_to_rgb": False}
    train_segmenter(bgr)
    run = train_segmenter(bgr, epochs=2, resume=True)
    assert api.evaluate("run", "d").metrics == pytest.approx(run.metrics, abs=0.1)

    api.export("run", "model.onnx", size=32)
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("model.onnx").metadata_props}
    image = Image.open("d/images/0.png").resize((32, 32))
    normalized = (np.asarray(image) / 255 - metadata["preprocessing"]["mean"]) / metadata["preprocessing"]["std"]
    session = onnxruntime.InferenceSession("model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: normalized.transpose(2, 0, 1)[None].astype("f")})
    model = load_inference_model(open_model("run"), device="cpu")
    with torch.no_grad():
        expected = model.module.encode_decode(model.preprocess_images(image)[0], [dict(img_shape=(32, 32))])
    np.testing.assert_allclose(actual, expected, atol=1e-4)

    hashes, content = open_model("run").spec.split["trained"].split(), Path("model.onnx").read_bytes()
    assert len(hashes) == 4 and not [value for value in hashes if value.encode() in content]
