"""Opening a model directory runs no code from it."""

import shutil
from pathlib import Path

import data_sets
import pytest
from runs import read_json

from coatformer import api


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt_config",
    [
        lambda config: config["heads"]["neck"].update(type="os.mkdir"),
        lambda config: config["heads"]["neck"].update(_scope_="antigravity"),
        lambda config: config["heads"]["neck"].update(init_cfg={"checkpoint": "x"}),
        lambda config: config["model_args"].update(checkpoint_path="x"),
        lambda config: config["model_args"].update(pretrained=True),
        lambda config: config.update(architecture="local-dir:x/coatformer_n"),
        lambda config: config.update(kind="../x"),
        lambda config: config.update(format_version=3),
    ],
)
def test_config_cannot_reference_code_or_files(get_run, corrupt_config):
    shutil.copytree(get_run("mask_rcnn").folder / "model", "model")
    config = read_json("model/config.json")
    corrupt_config(config)
    data_sets.save_json("model/config.json", config)
    with pytest.raises(api.UsageError, match=r"config\.json (does not describe|has format version 3)"):
        api.Predictor("model")


@pytest.mark.slow
def test_run_directory_is_opened_without_executing_its_config(get_run):
    shutil.copytree(get_run("classify").folder / "model", "run/model")
    Path("run/config.py").write_text("open('ran', 'w')")
    api.Predictor("run")
    assert not Path("ran").exists()
