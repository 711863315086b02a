"""Training from a run's `config.py`."""

import shutil
from pathlib import Path

import data_sets
import pytest
import torch
from runs import SHALLOW, read_json

from coatformer import api

pytestmark = pytest.mark.slow


@pytest.fixture
def original():
    data = data_sets.write_class_directories("d")
    return api.train("classify_coatformer_n", data=data, size=32, epochs=1, work_dir="a", cfg_options=SHALLOW).folder


def test_copied_run_resumes_in_the_copy(original):
    shutil.copytree(original, "copy")
    before = data_sets.read_all_files(original)
    api.train("copy/config.py", resume=True, epochs=2)
    assert Path("copy/epoch_2.pth").exists() and data_sets.read_all_files(original) == before
    assert str(original.resolve() / "data") not in Path("copy/config.py").read_text()


def test_new_run_reads_current_labels_and_is_independent(original):
    Path("d/dog").rename("d/wolf")
    api.train(original / "config.py", work_dir="new")
    assert read_json("new/model/config.json")["label_names"] == ["cat", "wolf"]
    assert str(original.resolve() / "data") not in Path("new/config.py").read_text()


def test_resuming_applies_a_new_weight_decay_and_rejects_another_optimizer(original):
    with pytest.raises(api.UsageError, match="the optimizer or its parameter groups differ"):
        api.train(original / "config.py", resume=True, epochs=2, cfg_options={"optim_wrapper.optimizer.type": "SGD"})
    options = {"optim_wrapper.optimizer.type": "BatchedMuon", "optim_wrapper.optimizer.weight_decay": 0.5}
    api.train(original / "config.py", resume=True, epochs=2, cfg_options=options)
    groups = torch.load(original / "epoch_2.pth")["optimizer"]["param_groups"]
    assert {group["weight_decay"] for group in groups} == {0, 0.5}
