"""Runs of every task under real signals, failed writes and concurrent commands."""

import os
import resource
import shutil
import signal
from pathlib import Path

import data_sets
import pytest
import torch
from processes import Command
from runs import FEW_BOXES, SHALLOW_FLAGS, SLIM_HEADS, STORED, read_json
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from coatformer import api
from coatformer.engine.runner import list_checkpoints
from coatformer.training import run as run_module

WORK_DIR = Path("run")


@pytest.fixture(params=["classify", "mask_rcnn", "upernet", "distill"])
def build_arguments(request):
    """A function that returns the arguments of a resumable `train` command, ending in its `--cfg-options`."""
    kind = request.param
    batch = 2 if kind == "upernet" else 4  # two steps in an epoch
    options = [
        "--data",
        data_sets.write_data_set_for_recipe(kind, "d"),
        "--size",
        64 if kind == "mask_rcnn" else 32,
        "--batch-size",
        batch,
        "--work-dir",
        WORK_DIR,
        "--resume",
    ]
    teacher = [f"model.teacher.model_name={STORED / 'classify'}", "model.teacher.size=32"] if kind == "distill" else []
    few_boxes = [f"{key}={value}" for key, value in (FEW_BOXES | SLIM_HEADS).items() if kind == "mask_rcnn"]
    return lambda epochs, *extra_arguments: [
        "train",
        f"{kind}_coatformer_n",
        *options,
        "--epochs",
        epochs,
        *SHALLOW_FLAGS,
        *teacher,
        *few_boxes,
        *extra_arguments,
    ]


def read_checkpoint_files():
    return {path.name: path.read_bytes() for path in list_checkpoints(WORK_DIR)}


def is_saving_another():
    return list_checkpoints(WORK_DIR) and any(WORK_DIR.glob(".epoch_*.partial"))


@pytest.mark.slow
def test_run_resumes_after_sigint_and_sigkill_during_save(build_arguments, cli):
    command = Command(*build_arguments(6))
    command.signal_when(lambda: list_checkpoints(WORK_DIR), signal.SIGSTOP)
    status, _, error = cli(*build_arguments(6))
    assert status == 2 and "another command is training" in error
    for signal_number in (signal.SIGINT, signal.SIGCONT):
        command.signal_when(lambda: True, signal_number)
    status, error = command.finish()
    assert status == 130 and "--resume" in error and "Traceback" not in error

    command = Command(*build_arguments(6))
    command.signal_when(is_saving_another, signal.SIGKILL)
    assert command.finish()[0] == -signal.SIGKILL
    reached = [torch.load(path, weights_only=True)["meta"]["iter"] for path in list_checkpoints(WORK_DIR)][-1]

    assert cli(*build_arguments(6))[0] == 0
    assert f"after iteration {reached} of" in (WORK_DIR / "train.log").read_text()
    assert (
        read_json(WORK_DIR, "metrics.json")
        and list(read_checkpoint_files())[-1] == "epoch_6.pth"
        and not any(WORK_DIR.glob(".*.partial"))
    )

    before = data_sets.read_all_files(WORK_DIR)
    status, _, error = cli(*(argument for argument in build_arguments(6) if argument != "--resume"))
    assert status == 2 and "already holds a run" in error and data_sets.read_all_files(WORK_DIR) == before


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_stopped_run_has_a_model_that_reproduces_its_metrics(signal_number):
    options = ["--data", data_sets.write_class_directories("d"), "--size", 32, "--epochs", 20, "--work-dir", WORK_DIR]
    command = Command("train", "classify_coatformer_n", *options, *SHALLOW_FLAGS)
    command.signal_when((WORK_DIR / "report.html").exists, signal_number)
    assert command.finish()[0] and "not finished" in (WORK_DIR / "report.html").read_text(encoding="utf-8")
    assert api.evaluate(WORK_DIR, "d").metrics == read_json(WORK_DIR, "metrics.json")


@pytest.mark.slow
def test_failed_write_or_non_finite_model_keeps_last_checkpoint(build_arguments, cli):
    keep_one = "default_hooks.checkpoint.max_keep_ckpts=1"
    assert cli(*build_arguments(1, keep_one))[0] == 0
    good, model = read_checkpoint_files(), data_sets.read_all_files(WORK_DIR / "model")

    limits = {resource.RLIMIT_FSIZE: len(good["epoch_1.pth"]) // 2}
    status, error = Command(*build_arguments(2, keep_one), limits=limits).finish()
    assert (status, error.count("\n")) == (2, 1) and "File too large" in error

    status, _, error = cli(*build_arguments(3, keep_one, "optim_wrapper.optimizer.lr=1e30"))
    assert status == 2 and "training stopped" in error

    def inject_overflow(
        module, *_
    ):  # as an fp16 activation leaves it. The loss, from the batch's own statistics, is finite.
        if isinstance(module, nn.BatchNorm2d) and module.training:
            module.running_var.data[0] = torch.inf

    with register_module_forward_hook(inject_overflow):
        status, _, error = cli(*build_arguments(2, keep_one))
    assert status == 2 and "running_var is no longer finite" in error
    assert (read_checkpoint_files(), data_sets.read_all_files(WORK_DIR / "model")) == (good, model) and not any(
        WORK_DIR.glob(".*.partial")
    )


@pytest.mark.parametrize(
    "override",
    ["optim_wrapper.optimiser.lr=1", "model.backbone.drop_pth_rate=0.1", "train_cfg.epochs=1", "model.size=1"],
)
def test_misspelled_config_key_is_a_usage_error(build_arguments, cli, override):
    status, _, error = cli(*build_arguments(1, override))
    assert (status, error.count("\n")) == (2, 1) and not read_checkpoint_files()


@pytest.mark.slow
def test_same_seed_gives_same_weights(build_arguments, cli):
    weights = []
    for seed in (1, 1, 2):
        assert cli(*build_arguments(1), "--seed", seed)[0] == 0
        weights.append((WORK_DIR / "model/model.safetensors").read_bytes())
        shutil.rmtree(WORK_DIR)
    assert weights[0] == weights[1] != weights[2]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "workers"), [("classify_coatformer_t", 2), ("classify_coatformer_n", 0)])
def test_killed_and_resumed_classifier_equals_uninterrupted_run(recipe, workers):
    """With mixup, drop path, a moving average, and gradients that accumulate across the epochs' ends."""
    data_sets.write_class_directories("data/imagenet/train", count=7)
    data_sets.write_class_directories("data/imagenet/val", count=2)
    overrides = [
        *SHALLOW_FLAGS,
        "auto_scale_lr.base_batch_size=10",
        "ema_decay=0.9",
        f"train_dataloader.num_workers={workers}",
    ]
    arguments = ["train", recipe, "--size", 32, "--batch-size", 2, "--epochs", 4, "--resume", *overrides, "--work-dir"]
    assert Command(*arguments, "whole").finish()[0] == 0
    command = Command(*arguments, WORK_DIR)
    command.signal_when(lambda: list_checkpoints(WORK_DIR), signal.SIGTERM)
    assert command.finish()[0] == -signal.SIGTERM and not (WORK_DIR / "epoch_4.pth").exists()
    assert Command(*arguments, WORK_DIR).finish()[0] == 0
    weights = (load_file(Path(directory, "model/model.safetensors")) for directory in ("whole", WORK_DIR))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_run_finished_during_data_check_is_not_overwritten(cli, monkeypatch):
    arguments = [
        "train",
        "classify_coatformer_n",
        "--data",
        data_sets.write_class_directories("d"),
        "--size",
        32,
        "--epochs",
        1,
    ]
    make_plan = run_module.make_plan

    def make_plan_after_concurrent_run(*plan_arguments):
        assert Command(*arguments, *SHALLOW_FLAGS).finish()[0] == 0
        return make_plan(*plan_arguments)

    monkeypatch.setattr(run_module, "make_plan", make_plan_after_concurrent_run)
    status, _, error = cli(*arguments, *SHALLOW_FLAGS)
    assert status == 2 and "already holds a run" in error and os.path.exists("work_dirs/classify_coatformer_n/model")
