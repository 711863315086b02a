"""Models and runs of every format version open, and reproduce their recorded outputs."""

import shutil
from pathlib import Path

import data_sets
import pytest
import timm
import torch
from PIL import Image
from pycocotools import mask as rle
from runs import STORED, read_json
from safetensors.torch import load_file
from timm.data import create_transform

from coatformer import api
from coatformer.weights.spec import FORMAT_VERSION

KINDS = ("classify", "mask_rcnn", "cascade_mask_rcnn", "upernet", "backbone")
TINY = {"model.backbone.width": 4, "model.backbone.depths": [1, 1, 1, 1]}
RUN = dict(size=32, batch_size=4, work_dir="run", cfg_options=TINY)
FIXTURE_DIRECTORIES = sorted(STORED.parent.glob("format_*"))


@torch.no_grad()
def compute_outputs(fixtures, name):
    image = Image.open(fixtures / "input.png")
    if name == "backbone":
        model = timm.create_model(f"local-dir:{fixtures / name}", pretrained=True).eval()
        return {"features": model(create_transform(**timm.data.resolve_model_data_config(model))(image)[None])}
    predictor = api.Predictor(fixtures / name, threshold=0 if name == "mask_rcnn" else None)  # the cascade uses its own
    prediction = predictor(image)
    if name == "upernet":
        return {"classes": torch.tensor(prediction.classes).float()}
    outputs = {
        "scores": [record["score"] for record in prediction.records],
        "labels": [predictor.spec.labels.names.index(record["label"]) for record in prediction.records],
    }
    if name != "classify":
        outputs["boxes"] = [record["bbox"] for record in prediction.records]
        outputs["masks"] = [rle.decode(record["segmentation"]).tolist() for record in prediction.records]
    return {key: torch.tensor(values, dtype=torch.uint8 if key == "masks" else None) for key, values in outputs.items()}


def test_current_format_has_fixtures():
    assert FIXTURE_DIRECTORIES[-1].name == f"format_{FORMAT_VERSION}"


@pytest.mark.parametrize("fixtures", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
@pytest.mark.parametrize("name", KINDS)
def test_outputs_equal_recorded_outputs(fixtures, name):
    recorded, outputs = load_file(fixtures / "outputs.safetensors"), compute_outputs(fixtures, name)
    assert {f"{name}.{key}" for key in outputs} == {key for key in recorded if key.startswith(f"{name}.")}
    for key, actual in outputs.items():
        expected = recorded[f"{name}.{key}"]
        assert expected.numel()
        if key in ("masks", "classes"):  # another processor may round a pixel the other way
            assert (actual != expected).sum() <= 4 < (expected != expected.flatten()[0]).sum()
        else:
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("fixtures", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def test_stored_run_resumes(fixtures):
    shutil.copytree(fixtures / "run", "run")
    api.train("classify_coatformer_n", data=fixtures / "data", epochs=2, resume=True, **RUN)
    assert "after iteration 2 of 4" in Path("run/train.log").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_newer_format_is_rejected(cli, kind):
    shutil.copytree(STORED / kind, "model")
    data_sets.save_json("model/config.json", read_json("model/config.json") | {"format_version": FORMAT_VERSION + 1})
    status, _, error = cli("explain", "model", STORED / "input.png", "--out", "out")
    assert status == 2 and f"format version {FORMAT_VERSION + 1}" in error and "Upgrade" in error
