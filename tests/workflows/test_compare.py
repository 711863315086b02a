"""`compare`: the same images and classes for every model, and intervals that match SciPy's."""

import json
import shutil
from collections import Counter
from pathlib import Path

import data_sets
import numpy as np
import pytest
from runs import STORED, read_json
from scipy.stats import bootstrap

from coatformer import api
from coatformer.data.split import build_split_record
from coatformer.engine.metrics import ImageRecord
from coatformer.evaluation.comparison import compute_scores
from coatformer.tasks.classification.metrics import ClassScores


def copy_model(run, destination, **changes):
    shutil.copytree(run.folder / "model", destination)
    data_sets.save_json(Path(destination, "config.json"), read_json(destination, "config.json") | changes)
    return destination


def create_metric(is_correct):
    metric = ClassScores()
    metric.dataset_meta = {"classes": ["a", "b"]}
    records = [ImageRecord("", Counter([(i % 2, (i + 1 - hit) % 2)]), 0) for i, hit in enumerate(is_correct.tolist())]
    metric.compute_metrics([(record, 1, hit, True) for record, hit in zip(records, is_correct.tolist(), strict=True)])
    return metric


def test_paired_interval_matches_scipy():
    rng = np.random.default_rng(1)
    first = rng.random(400) < 0.5
    second = first ^ (rng.random(400) < np.where(first, 0.02, 0.2))
    overall, per_class = compute_scores([create_metric(first), create_metric(second)], "top1", ["b"])
    for (_, score), selection in ((overall, slice(None)), (per_class["b"], slice(1, None, 2))):
        differences = 100.0 * second[selection] - 100.0 * first[selection]
        assert (score.value, score.difference) == pytest.approx((100 * second[selection].mean(), differences.mean()))
        expected = bootstrap([differences], np.mean, n_resamples=3000, method="percentile", rng=0).confidence_interval
        assert score.interval == pytest.approx(tuple(expected), abs=0.6)


@pytest.mark.slow
def test_classifiers_share_images_and_classes(get_run, cli):
    run = get_run("classify")
    data = api.check(run.data)
    first, second, third = data.labels.names
    seen = next(sample for sample in data.val if sample.classes == [first])
    data.train, data.val = [seen], []
    swapped = copy_model(run, "swapped", label_names=[second, first, "other"], split=build_split_record(data))
    status, printed, error = cli("compare", run.folder, swapped, "--data", run.data, "--out", "out", "--json")
    assert status == 0, error
    comparison = json.loads(printed)
    expected_images = {s.path for s in api.check(run.data).val if s.classes != [third]} - {seen.path}
    assert {run.data / name for name in comparison["images"]} == expected_images
    assert list(comparison["per_class"]) == [first, second] and min(comparison["milliseconds"]) > 0
    assert comparison["overall"][1] == {"value": 0, "difference": -100, "interval": [-100, -100]}
    (exclusion_note,) = (note for note in comparison["notes"] if "Left out: 1 image" in note)
    assert exclusion_note.startswith("Model 2: ") and comparison["notes"][0].startswith("Read class directories")
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3 * len(expected_images) and "<b>a" not in page and "&lt;b&gt;a" in page
    assert len(Path("out/per_image.csv").read_bytes().splitlines()) == 1 + len(expected_images)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "metric"), [(["mask_rcnn", "cascade_mask_rcnn"], "segm_mAP"), (["upernet"] * 2, "mIoU")]
)
def test_scores_are_those_of_validation(get_run, kinds, metric, monkeypatch):
    monkeypatch.setattr("coatformer.workflows.compare._TIMING_ROUNDS", 1)
    runs = list(map(get_run, kinds))
    comparison = api.compare([run.folder for run in runs], runs[0].data)
    assert [score.value for score in comparison.overall] == pytest.approx([run.metrics[metric] for run in runs])
    for name, (_, score) in comparison.per_class.items():
        expected = read_json(runs[1].folder, "per_class.json")[name]
        assert score.value == pytest.approx(expected.get(metric, expected.get("IoU")))
    assert (comparison.overall[1].interval == (0, 0)) == (kinds[0] == kinds[1])


@pytest.mark.slow
def test_onnx_file_matches_its_model_on_a_gpu_machine_without_onnxruntime_gpu(monkeypatch):
    monkeypatch.setattr("coatformer.workflows.compare._TIMING_ROUNDS", 1)
    monkeypatch.setattr("coatformer.workflows.compare.get_device", lambda: "cuda")
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    model = STORED.parent / "format_2" / "classify"
    data = data_sets.write_class_directories("d", read_json(model, "config.json")["label_names"], 2)
    comparison = api.compare([model, model.with_suffix(".onnx")], data)
    assert comparison.overall[1].interval == (0, 0)
    np.testing.assert_allclose(*zip(*comparison.images.values(), strict=True), atol=1e-4)


@pytest.mark.slow
def test_models_that_cannot_be_compared_are_an_error(get_run, cli):
    run = get_run("classify")
    for others, message in (([], "two or more"), ([get_run("upernet").folder], "one task")):
        status, _, error = cli("compare", run.folder, *others, "--data", run.data)
        assert status == 2 and message in error
