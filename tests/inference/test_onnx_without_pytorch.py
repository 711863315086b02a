"""Prediction from an ONNX file needs only ONNX Runtime, NumPy and Pillow. Release a109d58 exported the files."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image
from runs import STORED, read_json

from coatformer import api

FIXTURES = STORED.parent / "format_2"
KINDS = ("classify", "mask_rcnn", "upernet")
ALLOWED_PACKAGES = {"coatformer", "numpy", "onnxruntime", "PIL"}
IMAGE = Image.open(FIXTURES / "input.png").convert("RGB")


def copy_with_config(kind, update_config):
    """Copy a model directory and its ONNX file, with the same change to both configs."""
    shutil.copytree(FIXTURES / kind, kind)
    config, graph = read_json(kind, "config.json"), onnx.load(FIXTURES / f"{kind}.onnx")
    update_config(config)
    Path(kind, "config.json").write_text(json.dumps(config))
    onnx.helper.set_model_props(graph, {"config": json.dumps(config)})
    onnx.save(graph, f"{kind}.onnx")
    return kind, f"{kind}.onnx"


def enable_tiling(config):
    config["preprocessing"] |= {"factor": 0.8, "overlap": 16}


def assert_equal_predictions(actual, expected):
    assert [record["label"] for record in actual.records] == [record["label"] for record in expected.records]
    if expected.boxes is not None:
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
        assert (actual.masks != expected.masks).sum() < 0.001 * expected.masks.sum()
    else:
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-4)
    if expected.classes is not None:
        assert (actual.classes != expected.classes).mean() < 0.001 < expected.classes.std()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_tiled"), [*((kind, False) for kind in KINDS), ("mask_rcnn", 1), ("upernet", 1)])
def test_file_gives_the_predictions_of_its_model(kind, is_tiled):
    models = copy_with_config(kind, enable_tiling if is_tiled else lambda config: None)
    # A side that is a multiple of 5 is scaled by exactly 0.8, so that no pixel of the area resize is a rounding tie.
    images = [IMAGE.resize(size) for size in ((95, 65), (75, 130), (300, 140))]
    expected, actual = (api.Predictor(model, threshold=0)(images) for model in models)
    for pair in zip(actual, expected, strict=True):
        assert_equal_predictions(*pair)


@pytest.mark.slow
def test_prediction_imports_only_onnx_runtime_numpy_and_pillow():
    models = [str(FIXTURES / f"{kind}.onnx") for kind in KINDS]
    models += [copy_with_config(kind, enable_tiling)[1] for kind in KINDS[1:]]
    Path("in").mkdir()
    IMAGE.resize((200, 150)).save("in/photo.jpg")
    cv2.imwrite("in/16_bits.png", np.asarray(IMAGE).astype(np.uint16) * 257)
    code = f"""
import sys
import numpy, onnxruntime, PIL.Image
PIL.Image.init()
before = set(sys.modules)
from coatformer import api
from coatformer.cli import main
for index, model in enumerate({models}):
    assert main(["predict", model, "in", "--out", f"out{{index}}", "--format", "csv", "--threshold", "0"]) == 0
    predictor = api.Predictor(model, threshold=0)
    prediction = predictor("in/photo.jpg")
    assert prediction.masks is not None or prediction.probabilities is not None
    predictor.draw("in/photo.jpg", prediction)
    assert api.predict(model, "in", f"api{{index}}").count == 2
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)"""
    packages = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert "coatformer" in packages and set(packages) <= ALLOWED_PACKAGES
    assert len(list(Path().glob("out*/pictures/*.jpg"))) == 2 * len(models)


@pytest.mark.slow
def test_missing_package_is_named_with_status_2():
    IMAGE.save("a.png")
    Path("a.mp4").touch()
    model = FIXTURES / "mask_rcnn"
    commands = {
        f"predict {model}.onnx a.png --out drawn --threshold 0": None,
        f"predict {model} a.png --out out": 'pip install ".[all]"',
        f"predict {model}.onnx a.mp4 --out out": "pip install av",
        f"predict {model}.onnx a.png --out out --format coco": "pip install pycocotools",
        f"test {model}.onnx --data d": 'pip install ".[all]"',
        f"export {model} --out a.onnx": 'pip install ".[all]"',
        "predict nothing.onnx a.png --out out": "nothing.onnx does not exist",
    }
    code = f"""
import importlib.machinery, sys

class MinimalFinder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, *arguments):
        is_installed = name.partition(".")[0] in {{*sys.stdlib_module_names, *{ALLOWED_PACKAGES}}} or name[0] == "_"
        return super().find_spec(name, *arguments) if is_installed else None

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = MinimalFinder
from coatformer import api
from coatformer.cli import main
statuses = [main(command.split()) for command in {list(commands)}]
try:
    api.Predictor({str(model)!r})
except api.UsageError:
    print(*statuses)"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].split() == ["0", *["2"] * (len(commands) - 1)], result.stderr
    for advice, message in zip(list(commands.values())[1:], result.stderr.splitlines(), strict=True):
        assert advice in message
    assert Path("drawn/pictures/a.png.jpg").is_file()


def test_imagenet_descriptions_come_from_the_file():
    descriptions = {"n01440764": "tench, Tinca tinca", "n01443537": "goldfish, Carassius auratus"}
    fields = {"label_names": list(descriptions), "label_descriptions": descriptions}
    (record,) = api.Predictor(copy_with_config("classify", lambda config: config.update(fields))[1])(IMAGE).records
    assert record["label"] == descriptions[record["synset"]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "is damaged"),
        ((FIXTURES / "classify.onnx").read_bytes()[:9000], [], "is damaged"),
        (None, ["--device", "abacus"], "cannot use the device abacus"),
        (None, ["--size", "1"], "--size must be"),
    ],
    ids=["empty", "truncated", "device", "size"],
)
def test_invalid_file_or_option_is_a_usage_error(cli, content, options, message):
    Path("m.onnx").write_bytes((FIXTURES / "classify.onnx").read_bytes() if content is None else content)
    status, _, error = cli("predict", "m.onnx", FIXTURES / "input.png", "--out", "out", *options)
    assert (status, error.count("\n")) == (2, 1) and message in error
