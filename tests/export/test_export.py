"""`export`: the ONNX file and its metadata reproduce `predict`."""

import json
import shutil
from pathlib import Path

import data_sets
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from runs import SHALLOW
from timm.data import create_transform
from torch.nn import functional as F

from coatformer import api
from coatformer.export.pooling import DynamicAdaptiveAvgPool
from coatformer.models.folded import FoldedFeedForward


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    data = data_sets.write_class_directories(root / "d", data_sets.NAMES, count=10)
    api.train("classify_coatformer_n", data=data, size=64, epochs=8, work_dir=root / "run", cfg_options=SHALLOW)
    return root / "run", data


def open_onnx_model(path):
    session = onnxruntime.InferenceSession(path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    return (lambda x: session.run(None, {"image": np.asarray(x, np.float32)})), metadata


@pytest.mark.slow
def test_classifier_file_is_self_contained(classifier, cli):
    run, data = classifier
    status, printed, error = cli("export", run, "--out", "new/model.onnx")
    assert (status, error) == (0, "") and "3×3×67×129" in printed
    onnx.checker.check_model("new/model.onnx")
    assert [path.name for path in Path("new").iterdir()] == ["model.onnx"]
    assert not [substring for substring in (b"private", b".py") if substring in Path("new/model.onnx").read_bytes()]

    network, metadata = open_onnx_model("new/model.onnx")
    image = Image.open(next(data.rglob("*.png")))
    scores = torch.tensor(network(create_transform(**metadata["preprocessing"])(image)[None])[0][0]).softmax(0)
    (expected,) = api.Predictor(run)(image).records
    assert metadata["label_names"][scores.argmax()] == expected["label"]
    assert scores.max().item() == pytest.approx(expected["score"], abs=1e-4)

    reference = timm.create_model(f"local-dir:{run}/model", pretrained=True).eval()
    for shape in ((1, 3, 32, 32), (5, 3, 33, 1025), (1, 3, 400, 300)):
        x = torch.randn(shape)
        torch.testing.assert_close(torch.tensor(network(x)[0]), reference(x), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_int8_has_integer_weights_and_keeps_predictions(classifier):
    run, data = classifier
    result = api.export(run, "small.onnx", int8=True, calibrate=data)
    assert 0 < result.error < 0.3
    assert result.score_before == result.score_after == {"top1": 100, "balanced_top1": 100}
    sizes = dict.fromkeys((onnx.TensorProto.INT8, onnx.TensorProto.FLOAT), 0)
    for tensor in onnx.load("small.onnx").graph.initializer:
        sizes[tensor.data_type] = sizes.get(tensor.data_type, 0) + np.prod(tensor.dims)
    assert sizes[onnx.TensorProto.INT8] > 4 * sizes[onnx.TensorProto.FLOAT]

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "as_run.onnx"
    onnxruntime.InferenceSession("small.onnx", options)
    written, as_run = ([node.op_type for node in onnx.load(f).graph.node] for f in ("small.onnx", "as_run.onnx"))
    assert as_run.count("QGemm") >= written.count("Gemm") - 1 > 0  # all but the classifier's

    network, metadata = open_onnx_model("small.onnx")
    transform, predictor = create_transform(**metadata["preprocessing"]), api.Predictor(run)
    images = [Image.open(path) for path in data.rglob("*.png")]
    labels = [metadata["label_names"][i] for i in network(torch.stack([*map(transform, images)]))[0].argmax(1)]
    assert labels == [predictor(image).records[0]["label"] for image in images] and len(set(labels)) == 3


@pytest.mark.slow
def test_int8_error_is_bounded_for_bundled_weights(shared):
    Path("photos").mkdir()
    for path in sorted((shared / "imagenet-val").glob("*/*"))[::25]:
        shutil.copy(path, "photos")
    result = api.export("coatformer_n", "small.onnx", int8=True, calibrate="photos", size=224)
    assert result.error < 0.3 and result.shapes == [(1, 3, 224, 224)]
    assert len(api.predict("small.onnx", "photos", "out", pictures=False).records) == len(
        list(Path("photos").iterdir())
    )


@pytest.mark.slow
def test_upernet_matches_predictor_at_any_size():
    data = data_sets.write_mask_directories("d", (0, 3, 7))
    run = api.train("upernet_coatformer_n", data=data, size=64, epochs=4, cfg_options=SHALLOW)
    api.export(run.folder, "model.onnx")
    network, metadata = open_onnx_model("model.onnx")
    assert metadata["label_values"] == [0, 3, 7]
    image = Image.open("d/images/0.png").resize((77, 64))  # which the pipeline leaves as it is
    preprocessing = metadata["preprocessing"]
    pixels = (np.asarray(image) / 255 - preprocessing["mean"]) / preprocessing["std"]
    classes = network(pixels.transpose(2, 0, 1)[None])[0][0].argmax(0)
    assert (classes == api.Predictor(run.folder)(image).classes).mean() > 0.999 and len(np.unique(classes)) > 1
    assert api.evaluate("model.onnx", data).metrics == pytest.approx(run.metrics, abs=0.1)


@pytest.mark.slow
def test_backbone_outputs_its_feature_maps():
    arguments = dict(width=8, depths=[1, 0, 0, 0])
    model = timm.create_model("coatformer_n", num_classes=0, **arguments).eval()
    timm.models._hub.save_for_hf(model, "backbone", model_args=arguments, safe_serialization=True)
    api.export("backbone", "model.onnx")
    x = torch.randn(2, 3, 50, 90)
    stages = [torch.tensor(stage) for stage in open_onnx_model("model.onnx")[0](x)]
    torch.testing.assert_close(stages, model.forward_intermediates(x, intermediates_only=True), rtol=1e-3, atol=1e-3)


@given(st.integers(1, 6), st.integers(1, 20), st.integers(1, 20))
def test_dynamic_pool_equals_adaptive_avg_pool(bins, height, width):
    x = torch.randn(2, 3, height, width)
    torch.testing.assert_close(DynamicAdaptiveAvgPool(bins)(x), F.adaptive_avg_pool2d(x, bins))


@pytest.mark.slow
def test_mismatching_graph_is_not_written(classifier, cli, monkeypatch):
    monkeypatch.setattr(FoldedFeedForward, "forward", lambda _, x: x)
    Path("model.onnx").write_text("an earlier export")
    status, _, error = cli("export", classifier[0], "--out", "model.onnx", "--size", 64)
    assert status == 2 and "differs from PyTorch's" in error
    assert Path("model.onnx").read_text() == "an earlier export"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("coatformer_n --out model.pth", "ends in .onnx"),
        ("coatformer_n --out d/empty.jpg/m.onnx", "is not a directory"),
        ("coatformer_t.untrained --out m.onnx", "No pretrained weights"),
        ("coatformer_n --out m.onnx --int8", "go together"),
        ("coatformer_n --out m.onnx --calibrate d", "go together"),
        ("coatformer_n --out m.onnx --int8 --calibrate nowhere", "two or more images"),
        ("coatformer_n --out m.onnx --int8 --calibrate d", "empty.jpg: the file is empty"),
    ],
)
def test_invalid_arguments_are_usage_errors(cli, arguments, message):
    (data_sets.write_class_directories("d") / "empty.jpg").touch()
    status, _, error = cli("export", *arguments.split())
    assert (status, error.count("\n")) == (2, 1) and message in error
