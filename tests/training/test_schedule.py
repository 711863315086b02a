"""Schedulers and hooks keep their meaning when a run's length changes."""

import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS

from coatformer.tasks.loading import load_task
from coatformer.training.options import TrainingOptions
from coatformer.training.schedule import compute_schedule_overrides


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (dict(type="ExponentialLR", gamma=0.5), [1, 0.5, 0.25]),
        (dict(type="CosineRestartLR", periods=[2, 2], restart_weights=[1, 1], eta_min=0), [1, 0.5, 1]),
    ],
)
def test_epoch_based_scheduler_still_steps_per_epoch(scheduler, expected):
    task = load_task("classify_coatformer_n")
    task.cfg.param_scheduler = [scheduler]
    (config,) = compute_schedule_overrides(task, TrainingOptions(epochs=3, batch_size=4, data="d"), 32)[
        "param_scheduler"
    ]
    optimizer = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0))
    built, learning_rates = PARAM_SCHEDULERS.build(dict(config, optimizer=optimizer)), []
    for _ in range(3):
        learning_rates += optimizer.get_lr()["lr"]
        optimizer.step()
        for _ in range(1 if built.by_epoch else 8):
            built.step()
    assert learning_rates == pytest.approx(expected)


def test_rtmdet_keeps_its_learning_rate_and_moves_its_pipeline_switch():
    overrides = compute_schedule_overrides(
        load_task("heads/rtmdet"), TrainingOptions(epochs=30, batch_size=256), 10_000
    )
    assert overrides["optim_wrapper.optimizer.lr"] == pytest.approx(0.004)
    assert [hook["switch_epoch"] for hook in overrides["custom_hooks"] if "switch_epoch" in hook] == [28]


def test_plateau_scheduler_still_waits_for_epochs():
    task = load_task("classify_coatformer_n")
    task.cfg.param_scheduler = [dict(type="ReduceOnPlateauLR", monitor="top1", rule="greater", patience=1, factor=0.5)]
    (config,) = compute_schedule_overrides(task, TrainingOptions(epochs=4, batch_size=4, data="d"), 32)[
        "param_scheduler"
    ]
    optimizer = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0))
    built, learning_rates = PARAM_SCHEDULERS.build(dict(config, optimizer=optimizer)), []
    for _ in range(3):
        built.step({"top1": 50})
        learning_rates += optimizer.get_lr()["lr"]
    assert built.by_epoch and learning_rates == [1, 1, 0.5]
