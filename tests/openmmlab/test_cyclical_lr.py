"""`CyclicalLR`, against its formula and in runs."""

from pathlib import Path

import data_sets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from runs import NARROW
from torch import nn

from coatformer import api
from coatformer.openmmlab.cyclical import CyclicalLR
from coatformer.tasks.loading import load_task
from coatformer.training import schedule
from coatformer.training.options import TrainingOptions


def compute_learning_rates(steps, **options):
    optimizer = OptimWrapper(torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.5))
    scheduler, learning_rates = CyclicalLR(optimizer, **options), []
    for _ in range(steps):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return learning_rates


@given(st.integers(1, 9), st.floats(0.001, 0.05))
def test_learning_rate_equals_its_formula(period, lr_min):
    assert compute_learning_rates(7) == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1, 0.5, 0.4])
    expected = [0.5 - t % period * lr_min for t in range(30)]
    assert compute_learning_rates(30, period=period, min_ratio=lr_min / 0.5) == pytest.approx(expected)


@pytest.mark.slow
def test_scheduler_replaces_inherited_list_and_counts_run_epochs():
    recipe = Path(__file__).parents[2] / "configs" / "classify_coatformer_t.py"
    Path("mine.py").write_text(f"_base_ = [{str(recipe)!r}]\nparam_scheduler = [dict(type='CyclicalLR', period=3)]")
    overrides = NARROW | {"optim_wrapper.optimizer.lr": 0.03, "default_hooks.checkpoint.max_keep_ckpts": 9}
    api.train(
        "mine.py", data=data_sets.write_class_directories("d"), size=32, epochs=5, batch_size=4, cfg_options=overrides
    )
    after = [torch.load(f"work_dirs/mine/epoch_{i}.pth")["optimizer"]["param_groups"][0]["lr"] for i in range(1, 5)]
    assert after == pytest.approx([0.02, 0.01, 0.03, 0.02])
    assert Config.fromfile("work_dirs/mine/config.py").param_scheduler[0].hold == 2


def test_scheduler_counts_epochs_in_iteration_based_recipe():
    options = {"param_scheduler": [dict(type="CyclicalLR")], "optim_wrapper.accumulative_counts": 1}
    overrides = schedule.compute_schedule_overrides(load_task("upernet_coatformer_t", options), TrainingOptions(), 1000)
    assert overrides["param_scheduler"] == [dict(type="CyclicalLR", hold=500, by_epoch=False, end=160_000)]
