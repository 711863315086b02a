"""Prediction depends on the model directory alone."""

import subprocess
import sys

import pytest
from runs import STORED

from coatformer import api

pytestmark = pytest.mark.slow


def test_classifier_predicts_without_importing_mmengine():
    code = (
        "import sys; from coatformer import api; "
        f"print(api.predict({str(STORED / 'classify')!r}, {str(STORED / 'input.png')!r}, 'out').count, *sys.modules)"
    )
    count, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert count == "1" and "timm" in modules
    assert not {"mmengine", "mmcv", "coatformer.engine", "coatformer.openmmlab"} & set(modules)


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "cascade_mask_rcnn", "upernet"])
def test_stored_model_is_built_without_reading_a_config_file(kind, monkeypatch):
    monkeypatch.delattr("mmengine.config.Config.fromfile")
    predictor = api.Predictor(STORED / kind)
    assert predictor.draw(STORED / "input.png", predictor(STORED / "input.png")).mode == "RGB"
