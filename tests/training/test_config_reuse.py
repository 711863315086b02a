"""A run's saved `config.py` starts another run."""

from pathlib import Path

import data_sets
import pytest
import torch
from runs import SHALLOW, create_plan, read_json

from coatformer import api

pytestmark = pytest.mark.slow


def test_class_names_and_paths_are_not_interpolated():
    names = ["{{$HOME:x}}", "{{ fileDirname }}"]
    data = data_sets.write_class_directories("{{ fileBasename }}", names)
    api.train("classify_coatformer_n", data=data, size=32, epochs=1, work_dir="1", cfg_options=SHALLOW)
    api.train("1/config.py", work_dir="2")
    assert sorted(read_json("2/model/config.json")["label_names"]) == sorted(names)


def test_another_batch_size_rescales_schedule():
    options = dict(data=data_sets.write_class_directories("d", count=20), size=32, cfg_options=SHALLOW)
    api.train("classify_coatformer_n", epochs=1, batch_size=8, work_dir="1", **options)
    assert create_plan("1/config.py", batch_size=2).task.cfg.param_scheduler[-1]["end"] == 16
    assert torch.load("1/epoch_1.pth")["meta"]["iter"] == 4


def test_saved_config_reproduces_model():
    data_sets.write_mask_directories("d", (0, 1, 11))
    api.train("upernet_coatformer_n", data="d", ignore_index=11, size=48, epochs=1, work_dir="1", cfg_options=SHALLOW)
    api.train("1/config.py", work_dir="2")
    assert read_json("1/model/config.json") == read_json("2/model/config.json")
    assert Path("1/model/model.safetensors").read_bytes() == Path("2/model/model.safetensors").read_bytes()
