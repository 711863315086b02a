"""A run's model has the weights with the best validation score."""

from pathlib import Path

import data_sets
import numpy as np
import pytest
import torch
from PIL import Image
from runs import SHALLOW, read_json, train_shallow_classifier
from safetensors.torch import load_file

from coatformer import api
from coatformer.engine.metrics import EvaluationResult
from coatformer.tasks.classification.metrics import ClassScores

pytestmark = pytest.mark.slow


def test_model_has_best_weights_after_resume(monkeypatch):
    data_sets.write_class_directories("d")
    scores = iter([20.0, 90.0, 30.0, 30.0, 40.0])
    monkeypatch.setattr(ClassScores, "compute_result", lambda *_: EvaluationResult({"top1": next(scores)}))
    keep = {"default_hooks.checkpoint.max_keep_ckpts": 9}
    for epochs in (3, 4):
        assert (
            train_shallow_classifier(batch_size=8, epochs=epochs, resume=True, cfg_options=keep).metrics
            == read_json("run/metrics.json")
            == {"top1": 90}
        )
        best = torch.load("run/epoch_2.pth")["state_dict"]["backbone.net.head.fc.weight"]
        assert torch.equal(load_file("run/model/model.safetensors")["head.fc.weight"], best)


def test_interrupted_validation_is_repeated_on_resume(monkeypatch):
    data_sets.write_class_directories("d")
    scores = iter([50.0, KeyboardInterrupt, 90.0, 60.0])

    def compute_result(*_):
        if (value := next(scores)) is KeyboardInterrupt:
            raise value
        return EvaluationResult({"top1": value})

    monkeypatch.setattr(ClassScores, "compute_result", compute_result)
    with pytest.raises(KeyboardInterrupt):
        train_shallow_classifier(batch_size=8, epochs=3)
    assert train_shallow_classifier(batch_size=8, epochs=3, resume=True).metrics == {"top1": 90}
    with pytest.raises(api.UsageError, match="no optimizer"):
        train_shallow_classifier(batch_size=8, epochs=3, resume="run/best.pth")


def test_best_score_is_discarded_when_validation_labels_change():
    for split in ("train", "val"):
        data_sets.write_mask_directories(f"d/{split}", count=4)
    options = dict(data="d", size=32, work_dir="run", resume=True, cfg_options=SHALLOW)
    before = api.train("upernet_coatformer_n", epochs=8, **options).metrics
    for path in Path("d/val/masks").iterdir():
        data_sets.save_mask(path, (np.asarray(Image.open(path)) + 1) % 3)
    after = api.train("upernet_coatformer_n", epochs=9, **options).metrics
    assert after == pytest.approx(api.evaluate("run", "d").metrics) and after["mIoU"] < before["mIoU"]
