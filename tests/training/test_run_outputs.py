"""The files that a run writes: checkpoints, the report and the model card."""

from html.parser import HTMLParser
from pathlib import Path

import data_sets
import pytest
import torch
from runs import SHALLOW_FLAGS, read_json, train_shallow_classifier
from safetensors.torch import load_file

from coatformer import api
from coatformer.engine.runner import list_checkpoints

pytestmark = pytest.mark.slow

CLASSIFY = ["classify_coatformer_n", "--data", "d", "--size", "32", "--batch-size", "4", "--work-dir", "run"]

KINDS = ["classify", "mask_rcnn", "cascade_mask_rcnn", "upernet"]


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoint_needs_no_safe_globals(get_run, kind, monkeypatch):
    checkpoint = get_run(kind).folder / "epoch_8.pth"
    monkeypatch.setattr("torch._weights_only_unpickler._marked_safe_globals_set", set())
    assert torch.serialization.get_unsafe_globals_in_checkpoint(checkpoint) == []


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn"])
def test_report_is_self_contained_and_escapes_class_names(get_run, kind):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed((get_run(kind).folder / "report.html").read_text(encoding="utf-8"))
    assert set(read_json(get_run(kind).folder, "model/config.json")["label_names"]) <= set(texts)
    assert {"Confusion matrix", "precision", "recall"} <= set(texts)
    assert {"svg", "img"} <= {tag for tag, _ in tags}
    assert all(a["src"].startswith("data:") for _, a in tags if "src" in a) and not any("href" in a for _, a in tags)
    card = (get_run(kind).folder / "model" / "README.md").read_text(encoding="utf-8")
    assert "<b>" not in card and "[x](y)" not in card


def load_best_checkpoint(directory):
    best = torch.load(f"{directory}/best.pth")["meta"]["iter"]
    return next(c for c in map(torch.load, list_checkpoints(Path(directory))) if c["meta"]["iter"] == best)


@pytest.fixture
def data():
    return data_sets.write_class_directories("d")


def test_ema_weights_are_saved_and_scored(data):
    run = train_shallow_classifier(cfg_options={"ema_decay": 0.9999})
    assert "decay of 0.5," in Path("run/train.log").read_text()  # four steps would hardly move the average
    checkpoint, saved = load_best_checkpoint("run"), load_file("run/model/model.safetensors")["head.fc.weight"]
    assert torch.equal(saved, checkpoint["state_dict"]["backbone.net.head.fc.weight"])
    assert not torch.equal(saved, checkpoint["ema_state_dict"]["module.backbone.net.head.fc.weight"])
    assert api.evaluate("run", "d").metrics == run.metrics


def test_tensorboard_backend_logs_metrics(data):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train_shallow_classifier(cfg_options={"visualizer.vis_backends.0.type": "TensorboardVisBackend"})
    (file,) = Path("run").rglob("events.out.*")
    assert events.EventAccumulator(str(file)).Reload().Scalars("top1")[-1].value == pytest.approx(run.metrics["top1"])


def test_piped_output_is_brief_and_log_file_has_details(data, cli, monkeypatch):
    monkeypatch.setattr("coatformer.engine.heartbeat.FIRST_INTERVAL_SECONDS", 1000)  # a slow machine would log more
    status, printed, error = cli("train", *CLASSIFY, "--epochs", "1", *SHALLOW_FLAGS)
    assert (status, error) == (0, "")
    assert len(printed.splitlines()) < 12 and "\r" not in printed and "loss" in printed
    log = Path("run/train.log").read_text()
    assert "System environment" in log and "random weights" in log
