"""Results during a run, early stopping, and the messages of a slow run."""

import os
import signal
import threading
from pathlib import Path

import data_sets
import pytest
import torch
from runs import SHALLOW, STORED, create_plan, read_json, train_shallow_classifier
from safetensors.torch import load_file

from coatformer import api
from coatformer.engine import heartbeat
from coatformer.engine.metrics import EvaluationResult
from coatformer.engine.runner import list_checkpoints
from coatformer.tasks.classification.metrics import ClassScores
from coatformer.tasks.classification.model import TimmClassifier
from coatformer.tasks.distillation.metrics import Similarity
from coatformer.training import results
from coatformer.training.run_directory import is_finished

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _write_dataset(_seed_and_isolate_test):
    data_sets.write_class_directories("d")


@pytest.fixture
def set_scores(monkeypatch):
    """A function that sets the results of the next validations. None stands for Ctrl-C."""

    def set_values(*values):
        remaining = list(values)

        def compute_result(*_):
            if (value := remaining.pop(0)) is None:
                raise KeyboardInterrupt
            return EvaluationResult({"top1": float(value)})

        monkeypatch.setattr(ClassScores, "compute_result", compute_result)
        return remaining

    return set_values


def train(**options):
    """An epoch is one iteration."""
    return train_shallow_classifier(batch_size=8, resume=True, **options)


def test_sigint_while_results_are_written_leaves_all_of_them_current(monkeypatch, request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    save = results.save_model_directory

    def interrupt_and_save(*arguments, **options):
        os.kill(os.getpid(), signal.SIGINT)
        save(*arguments, **options)

    monkeypatch.setattr(results, "save_model_directory", interrupt_and_save)
    monkeypatch.setattr(results, "_FIRST_EXAMPLES_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(epochs=3)
    report = Path("run/report.html").read_text(encoding="utf-8")
    assert "up to epoch 1 of 3" in report and "<img" in report and not is_finished(Path("run"))
    assert api.evaluate("run", "d").metrics == read_json("run/metrics.json")
    best = torch.load("run/epoch_1.pth")["state_dict"]["backbone.net.head.fc.weight"]
    assert torch.equal(load_file("run/model/model.safetensors")["head.fc.weight"], best)


def test_early_stopping_counts_across_resumes_and_a_tie_is_no_improvement(set_scores):
    set_scores(10, 50, 50, None)
    with pytest.raises(KeyboardInterrupt):
        train(epochs=20, early_stopping_epochs=3)
    assert read_json("run/metrics.json") == {"top1": 50} and not list(Path("run").glob("README.before*"))
    for scores in ((40, 30), (30,)):  # a resumed run first validates its checkpoint
        remaining = set_scores(*scores)
        assert train(epochs=20).metrics == {"top1": 50} and not remaining
        assert list_checkpoints(Path("run"))[-1].name == "epoch_5.pth" and is_finished(Path("run"))
    assert "Stopped early at epoch 5 of 20" in Path("run/report.html").read_text(encoding="utf-8")
    set_scores(30, 60, 60)
    assert train(epochs=7, early_stopping_epochs=4).metrics == {"top1": 60}


def test_early_stopping_counts_epochs_in_an_iteration_based_run(set_scores):
    loop = {"train_cfg": dict(_delete_=True, type="IterBasedTrainLoop", max_iters=99), "own_data_budget": None}
    set_scores(50, 40, 40)
    train_shallow_classifier(epochs=None, early_stopping_epochs=2, cfg_options=loop | {"param_scheduler": []})
    assert list_checkpoints(Path("run"))[-1].name == "iter_6.pth"


def test_run_with_results_but_no_checkpoint_yet_restarts(set_scores):
    set_scores(10, None, 20, 30)
    with pytest.raises(KeyboardInterrupt):
        train(epochs=3, cfg_options={"default_hooks.checkpoint.interval": 3})
    assert train(epochs=2).metrics == {"top1": 30}


def test_early_stopping_needs_a_positive_count():
    with pytest.raises(api.UsageError, match="--early-stopping-epochs must be"):
        create_plan("classify_coatformer_n", early_stopping_epochs=0)


def test_slow_first_iteration_logs_a_duration_before_it_ends(monkeypatch, caplog):
    forward, is_logged = TimmClassifier.forward, threading.Event()

    def wait_and_forward(*arguments, **options):
        assert is_logged.wait(30)
        return forward(*arguments, **options)

    def observe_record(record):
        if "At this speed, 2 iterations take more than" in record.getMessage():
            is_logged.set()
        return True

    monkeypatch.setattr(heartbeat, "FIRST_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(heartbeat.logger, "filters", [observe_record])
    monkeypatch.setattr(TimmClassifier, "forward", wait_and_forward)
    train()
    assert "left" in next(line for line in caplog.messages if "iteration 1/2" in line)


@pytest.mark.parametrize(("save_best", "expected_epoch"), [("similarity", 1), ("agreement", 2)])
def test_distillation_keeps_the_weights_with_the_best_named_metric(monkeypatch, save_best, expected_epoch):
    scores = ({"similarity": a, "agreement": b} for a, b in [(90.0, 10.0), (20.0, 80.0), (30.0, 30.0)])
    monkeypatch.setattr(Similarity, "compute_result", lambda *_: EvaluationResult(next(scores)))
    overrides = {"model.teacher.model_name": str(STORED / "classify"), "model.teacher.size": 32}
    overrides |= {"default_hooks.checkpoint.save_best": save_best, "default_hooks.checkpoint.max_keep_ckpts": 3}
    api.train("distill_coatformer_n", data="d", size=32, epochs=3, work_dir="run", cfg_options=SHALLOW | overrides)
    expected = torch.load(f"run/epoch_{expected_epoch}.pth")["state_dict"]["backbone.net.head.fc.weight"]
    assert torch.equal(load_file("run/model/model.safetensors")["head.fc.weight"], expected)
    assert Path(f"run/best_{save_best}_epoch_{expected_epoch}.pth").exists()


def test_save_best_that_validation_does_not_report_is_a_usage_error():
    overrides = {"model.teacher.model_name": str(STORED / "backbone"), "model.teacher.size": 32}
    overrides |= {"default_hooks.checkpoint.save_best": "agreement"}
    with pytest.raises(api.UsageError, match="save_best is agreement, but validation reports similarity"):
        api.train("distill_coatformer_n", data="d", size=32, epochs=1, cfg_options=SHALLOW | overrides)
