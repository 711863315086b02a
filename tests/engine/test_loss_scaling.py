"""Loss scaling, with the CPU's `GradScaler` in place of a GPU's."""

import itertools
from pathlib import Path

import data_sets
import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from runs import SHALLOW
from torch.nn.modules.module import register_module_forward_pre_hook

from coatformer import api


@OPTIM_WRAPPERS.register_module()
class ScalingWrapper(OptimWrapper):
    """mmengine's `AmpOptimWrapper` rejects a CPU. These are its steps, with the CPU's GradScaler."""

    def __init__(self, **options):
        super().__init__(**options)
        self.loss_scaler = torch.amp.GradScaler("cpu")

    def backward(self, loss):
        super().backward(self.loss_scaler.scale(loss))

    def step(self):
        self.loss_scaler.step(self.optimizer)
        self.loss_scaler.update()

    def state_dict(self):
        return super().state_dict() | {"loss_scaler": self.loss_scaler.state_dict()}


def train_with_optional_scaler(epochs, has_scaler, **overrides):
    overrides = SHALLOW | overrides | ({"optim_wrapper.type": "ScalingWrapper"} if has_scaler else {})
    return api.train(
        "classify_coatformer_n",
        data="d",
        size=32,
        batch_size=4,
        epochs=epochs,
        resume=True,
        work_dir="run",
        cfg_options=overrides,
    )


@pytest.mark.slow
def test_pending_scaled_gradients_resume_without_scaler():
    data_sets.write_class_directories("d")
    overrides = {"optim_wrapper.accumulative_counts": 3, "optim_wrapper.optimizer.lr": 1e-4}
    train_with_optional_scaler(2, True, **overrides)
    for name in ("epoch_2.pth", "best.pth"):
        Path("run", name).unlink()
    assert max(x.abs().max() for x in torch.load("run/epoch_1.pth")["gradients"].values()) > 1000
    train_with_optional_scaler(2, False, **overrides)
    states = torch.load("run/epoch_2.pth")["optimizer"]["state"].values()
    assert max(state["exp_avg"].abs().max() for state in states) < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overflow_count", "has_scaler", "should_stop"), [(1, True, False), (99, True, True), (1, False, True)]
)
def test_scaler_skips_one_overflow_and_persistent_overflow_stops_run(overflow_count, has_scaler, should_stop):
    data_sets.write_class_directories("d", count=60)
    steps = itertools.count()

    def inject_overflow(module, inputs):
        if type(module).__name__ == "Stem" and module.training and 1 <= next(steps) <= overflow_count:
            return inputs[0] * torch.inf

    with register_module_forward_pre_hook(inject_overflow):
        if should_stop:
            with pytest.raises(api.UsageError, match="the loss became nan"):
                train_with_optional_scaler(1, has_scaler)
        else:
            train_with_optional_scaler(1, has_scaler)
            assert all(x.isfinite().all() for x in torch.load("run/epoch_1.pth")["state_dict"].values())
