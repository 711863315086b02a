"""The `demo` command."""

from pathlib import Path

import pytest
from runs import read_json


@pytest.mark.slow
def test_demo_uses_new_directory(cli, monkeypatch):
    monkeypatch.setattr("coatformer.workflows.demo._TRAINING_IMAGES", 8)
    monkeypatch.setattr("coatformer.workflows.demo._VALIDATION_IMAGES", 2)
    Path("work_dirs/demo").mkdir(parents=True)
    assert cli("demo", "--epochs", "1")[0] == 0
    assert "segm_mAP_50" in read_json("work_dirs/demo_2/metrics.json")
    assert len(list(Path("work_dirs/demo_2/predictions/pictures").iterdir())) == 2
    assert not list(Path("work_dirs/demo").iterdir())
