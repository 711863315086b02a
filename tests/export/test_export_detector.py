"""An exported detector matches mmdet. Tracing is slow, so one model is traced and the others run eagerly."""

import json
import re
import shutil
import sys
from pathlib import Path

import data_sets
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from PIL import Image
from runs import STORED, read_json

from coatformer import api
from coatformer.data.shapes import draw_shapes
from coatformer.export import onnx_file
from coatformer.inference.model import load_inference_model
from coatformer.models.folded import FoldedFeedForward
from coatformer.tasks.detection import exportable
from coatformer.tasks.detection.export import DetectionExport
from coatformer.tasks.detection.export_rules import ObjectRules
from coatformer.tasks.loading import load_stored_task
from coatformer.weights.store import open_model

IMAGE = Image.open(STORED / "input.png").convert("RGB").resize((70, 64))  # which is padded to 96 columns


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """The stored Mask R-CNN, with `max_per_img` raised to 250, and its export."""
    model_directory = shutil.copytree(STORED / "mask_rcnn", tmp_path_factory.mktemp("export") / "model")
    config = json.loads((model_directory / "config.json").read_text())
    config["heads"]["test_cfg"]["rcnn"].update(max_per_img=250, score_thr=0.001)
    (model_directory / "config.json").write_text(json.dumps(config))
    api.export(model_directory, model_directory.parent / "detector.onnx")
    return model_directory


@pytest.fixture(scope="module")
def onnx_path(model_directory):
    return model_directory.parent / "detector.onnx"


@pytest.fixture
def traced_once(onnx_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "to_onnx", lambda *_: onnx.load(onnx_path))


def run_onnx(onnx_path, image):
    return [torch.tensor(y) for y in onnxruntime.InferenceSession(onnx_path).run(None, {"image": image.numpy()})]


@torch.no_grad()
def compute_mmdet_outputs(model, image, samples=None):
    return ObjectRules(model.cpu()).compute_expected(image.cpu(), samples, {})


@pytest.mark.slow
def test_file_has_standard_operators_and_documented_names(onnx_path):
    model = onnx.load(onnx_path)
    onnx.checker.check_model(model)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 20)]
    assert [value.name for value in model.graph.input] == ["image"]
    assert [value.name for value in model.graph.output] == ["boxes", "scores", "labels", "masks"]


@pytest.mark.slow
def test_boxes_are_clipped_to_unpadded_image(model_directory, onnx_path):
    model = load_inference_model(open_model(model_directory))
    image, samples = model.preprocess_images(IMAGE)
    actual = run_onnx(onnx_path, image.cpu())
    torch.testing.assert_close(actual, compute_mmdet_outputs(model.module, image, samples), rtol=1e-3, atol=1e-3)
    assert image.shape[3] == 96 and actual[0][:, 2].max() == 70


@pytest.mark.slow
@pytest.mark.parametrize(("size", "min_count"), [((32, 32), 1), ((33, 301), 1), ((411, 350), 200)])
def test_detections_match_mmdet_at_any_size_in_score_order(model_directory, onnx_path, size, min_count):
    model = load_inference_model(open_model(model_directory)).module
    image = torch.randn(1, 3, size[0] // 8 + 1, size[1] // 8 + 1)
    image = torch.nn.functional.interpolate(image, size, mode="bilinear")
    actual, expected = run_onnx(onnx_path, image), compute_mmdet_outputs(model, image)
    assert len(actual[1]) >= min_count and (actual[1].diff() <= 0).all()
    assert ObjectRules(model).compute_error([(expected, actual)], int8=False) < 1e-4


@pytest.mark.slow
def test_no_objects_give_empty_arrays(onnx_path):
    assert [y.shape for y in run_onnx(onnx_path, torch.zeros(1, 3, 64, 64))] == [(0, 4), (0,), (0,), (0, 28, 28)]


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["lateral_convs.0.conv", "rpn_cls", "rpn_reg", "fc_cls", "fc_reg", "conv_logits"])
def test_nan_in_any_layer_propagates_to_scores(onnx_path, layer):
    model = onnx.load(onnx_path)
    (bias,) = (tensor for tensor in model.graph.initializer if tensor.name.endswith(f"{layer}.bias"))
    bias.raw_data = np.full(bias.dims, np.nan, np.float32).tobytes()
    for image in (torch.randn(1, 3, 64, 64), torch.zeros(1, 3, 64, 64)):  # with objects and without
        scores = run_onnx(model.SerializeToString(), image)[1]
        assert len(scores) and scores.isnan().all()


@pytest.mark.slow
def test_openvino_matches_onnx_runtime(model_directory, onnx_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # which would report the import to its makers
    network = (
        pytest.importorskip("openvino").Core().compile_model(onnx_path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    )
    for image in (
        load_inference_model(open_model(model_directory)).preprocess_images(IMAGE)[0].cpu(),
        torch.zeros(1, 3, 45, 64),
    ):
        actual = [torch.tensor(y) for y in network(image.numpy()).to_tuple()]
        torch.testing.assert_close(actual, run_onnx(onnx_path, image), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_documented_program_matches_predictor(model_directory, onnx_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    program = re.search(r"## Detectors.*?```python\n(.*?)```", page, re.DOTALL)[1]
    shutil.copy(onnx_path, ".")
    Path("new_photos").mkdir()
    IMAGE.resize((231, 150)).save("new_photos/1.jpg")
    exec(program.replace(">= 0.3", ">= 0"), names := {})
    best = max(api.Predictor(model_directory)("new_photos/1.jpg").records, key=lambda record: record["score"])
    x, y, width, height = best["bbox"]
    nearest = np.abs(names["boxes"] - [x, y, x + width, y + height]).max(1).argmin()
    assert names["boxes"][nearest] == pytest.approx([x, y, x + width, y + height], abs=0.5)
    assert names["scores"][nearest] == pytest.approx(best["score"], abs=0.01)
    printed = capsys.readouterr().out
    assert best["label"] in printed and "covers" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "classes", "agnostic", "options"),
    [
        ("cascade_mask_rcnn", 3, True, {}),
        ("cascade_mask_rcnn", 7, False, {"test_cfg.rpn.min_bbox_size": 9}),
        ("cascade_mask_rcnn", 1, False, {"roi_head.mask_head": None, "roi_head.mask_roi_extractor": None}),
        ("mask_rcnn", 2, True, {"roi_head.mask_head.class_agnostic": True, "test_cfg.rcnn.nms.class_agnostic": True}),
        ("mask_rcnn", 80, False, {"test_cfg.rcnn.score_thr": 0.0}),
    ],
)
@torch.no_grad()
def test_exportable_module_follows_head_config(kind, classes, agnostic, options):
    stored = load_inference_model(open_model(STORED / kind))
    image, samples = stored.preprocess_images(IMAGE)
    task = load_stored_task(open_model(STORED / kind))
    task.config.set_num_classes(classes, with_mask=True)
    cfg = Config(task.cfg.model.to_dict())
    cfg.merge_from_dict(options)
    for head in cfg.roi_head.bbox_head if "cascade" in kind else [cfg.roi_head.bbox_head]:
        head.reg_class_agnostic = agnostic
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = MODELS.build(cfg._cfg_dict).eval()
    for name in ("backbone", "neck", "rpn_head"):
        setattr(model, name, getattr(stored.module, name).cpu())
    model.rpn_head.test_cfg = model.test_cfg.rpn
    stored.module = model
    form, names, _ = DetectionExport(stored).create_exportable()
    actual = form(image.cpu())
    assert len(actual[0]) == 5 and len(names) == len(actual)
    torch.testing.assert_close(list(actual), compute_mmdet_outputs(model, image, samples), rtol=1e-4, atol=1e-4)


def test_comparison_tolerates_only_near_ties():
    rules = ObjectRules(load_inference_model(open_model(STORED / "mask_rcnn")).module)
    corners = torch.rand(40, 2) * 500
    expected = [torch.cat([corners, corners + 20], 1), torch.rand(40), torch.arange(40) % 3, torch.rand(40, 28, 28)]
    assert rules.compute_error([(expected, [y.flip(0)[2:] for y in expected])], int8=False) == 0
    wrong = [[y[:count] for y in expected] for count in (0, 20)]
    wrong += [[y + change * (i == j) for j, y in enumerate(expected)] for i, change in enumerate((0.1, 0.01, 1, 0.01))]
    for actual in wrong:
        assert min(rules.compute_error([pair], int8=False) for pair in ((expected, actual), (actual, expected))) > 1e-3
    expected[1] = torch.ones(40)
    assert rules.compute_agreement([(expected, wrong[1])]) == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("weights", "not finite in PyTorch itself"),
        ("form", "exportable form differs from its own prediction"),
        ("folding", "folded network's output differs"),
        ("graph", "but ONNX Runtime differs"),
    ],
)
def test_failed_check_names_faulty_step(model_directory, onnx_path, cli, monkeypatch, fault, message):
    """With a threshold that nothing passes, as for a detector that knows no drawn shapes."""
    graph, model = onnx.load(onnx_path), load_inference_model(open_model(model_directory))
    model.module.test_cfg.rcnn.score_thr = 1.0
    for tensor in graph.graph.initializer:
        if tensor.name == "score_threshold" or tensor.name.endswith("fc_reg.bias"):
            tensor.raw_data = np.ones(tensor.dims, np.float32).tobytes()
    monkeypatch.setattr(onnx_file, "to_onnx", lambda *_: graph)
    monkeypatch.setattr(onnx_file, "load_inference_model", lambda *_, **__: model)
    if fault == "weights":
        model.module.rpn_head.rpn_reg.bias.data.fill_(torch.nan)
    elif fault == "form":
        monkeypatch.setattr(exportable, "_select_class", lambda values, _: 1 - values[:, 0])
    elif fault == "folding":
        monkeypatch.setattr(FoldedFeedForward, "forward", lambda _, x: -x)
    status, _, error = cli("export", model_directory, "--out", "model.onnx")
    assert status == 2 and message in error and not Path("model.onnx").exists()


@pytest.mark.slow
def test_int8_keeps_detections_and_float_output_layers(model_directory, traced_once):
    draw_shapes(Path("d"), 8, 2, 64)
    result = api.export(model_directory, "small.onnx", int8=True, calibrate="d")
    assert 0 < result.error < 0.1
    weights = {tensor.name: tensor for tensor in onnx.load("small.onnx").graph.initializer}
    integers = " ".join(name for name, tensor in weights.items() if tensor.data_type == onnx.TensorProto.INT8)
    assert all(layer in integers for layer in ("rpn_conv", "shared_fcs", "mask_stages.0.head.convs"))
    assert not any(layer in integers for layer in ObjectRules.float_layers)
    assert run_onnx("small.onnx", torch.zeros(1, 3, 64, 64))[0].shape == (0, 4)
    assert run_onnx("small.onnx", torch.full((1, 3, 64, 64), torch.nan))[1].isnan().any()


@pytest.mark.slow
def test_onnx_file_works_with_predict_and_test(model_directory, onnx_path):
    expected, actual = (api.Predictor(model, threshold=0.2)(IMAGE) for model in (model_directory, onnx_path))
    assert expected.labels.tolist() == actual.labels.tolist() != []
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
    assert (expected.masks == actual.masks).mean() > 0.999
    data = data_sets.write_shapes("d")
    scores = [api.evaluate(model, data).metrics for model in (model_directory, onnx_path)]
    assert scores[1] == pytest.approx(scores[0], abs=0.3) and scores[0]["segm_mAP_50"] > 20
    with pytest.raises(api.UsageError, match="only `predict` and `test`"):
        api.Explainer(onnx_path)


@pytest.mark.slow
def test_onnx_file_keeps_tiling_and_thresholds(model_directory, traced_once):
    shutil.copytree(model_directory, "tiled")
    config = read_json("tiled/config.json") | {"thresholds": [0.2, 0.3, 0.2]}
    config["preprocessing"] |= {"factor": 1.0, "overlap": 16}
    data_sets.save_json("tiled/config.json", config)
    api.export("tiled", "tiled.onnx")
    wide = Image.fromarray(np.tile(np.asarray(IMAGE), (1, 4, 1)))
    expected, actual = (api.Predictor(model)(wide) for model in ("tiled", "tiled.onnx"))
    assert expected.boxes[:, 0].max() > 200 and expected.scores.min() >= 0.2
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
