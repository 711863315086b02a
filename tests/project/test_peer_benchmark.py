"""The metrics and the time budget of `benchmarks/peers.py`."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from coatformer.data.description import DataSet, Labels, Sample

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SCORING = runpy.run_path(BENCHMARKS / "peers_scoring.py")


def test_miou_pools_images_and_skips_ignored_pixels():
    masks = {"a.png": [[10, 10, 20, 99]], "b.png": [[20, 20, 20, 10]]}
    predictions = {"a.png": [[0, 1, 1, 0]], "b.png": [[1, 1, 0, 0]]}
    for name, mask in masks.items():
        Image.fromarray(np.uint8(mask)).save(name)
    samples = [Sample(Path(name), mask=Path(name)) for name in masks]
    dataset = DataSet(Path(), "segmentation", Labels(["x", "y", "absent"], [10, 20, 30], ignore=99), val=samples)
    metrics = SCORING["score_segmenter"](lambda path: np.array(predictions[path.name]), dataset)
    assert metrics == {"mIoU": pytest.approx(100 * (2 / 4 + 3 / 5) / 2)}


@pytest.mark.parametrize(("label", "expected"), [(1, {"AP": 50, "AP50": 100}), (0, {"AP": 0, "AP50": 0})])
def test_ap_counts_five_of_ten_thresholds_at_iou_072(label, expected):
    sample = Sample(Path("a.png"), ["y"], [{"bbox": [10, 20, 100, 50]}], size=(200, 100))
    dataset = DataSet(Path(), "detection", Labels(["x", "y"]), val=[sample])
    detections = np.array([[10.0, 20, 82, 70]]), np.array([0.9]), np.array([label])
    assert SCORING["score_detector"](lambda _: detections, dataset) == pytest.approx(expected)


def test_learning_rate_decays_to_zero_within_budget(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import peers_budget

    monkeypatch.setattr(peers_budget, "get_cpu_seconds", iter([7, *range(7, 100)]).__next__)
    budget, optimizer, learning_rates = peers_budget.Budget(24), torch.optim.SGD([torch.zeros(1)], lr=22), []
    for _ in budget.sample_indices(5):
        budget.set_learning_rate(optimizer)
        learning_rates.append(optimizer.param_groups[0]["lr"])
    assert learning_rates == pytest.approx([0.22, 11.22, *range(22, 0, -1)])
    assert (budget.startup_seconds, budget.training_seconds, budget.image_count) == (7, 24, 24)
