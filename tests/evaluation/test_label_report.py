"""`test --out`, `test --split`, and data sets whose classes differ from the model's."""

import csv
import shutil
from html.parser import HTMLParser
from pathlib import Path

import data_sets
import numpy as np
import pytest
from PIL import Image
from reference_metrics import compute_miou
from runs import read_json

from coatformer import api

pytestmark = pytest.mark.slow

VAL_ANNOTATIONS = "d/annotations/instances_val2017.json"


def read_outputs(directory):
    """Return the rows of per_image.csv, and the texts and the image sources of report.html."""
    texts, sources, parser = [], [], HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda _, pairs: sources.extend(value for key, value in pairs if key == "src")
    parser.feed(Path(directory, "report.html").read_text(encoding="utf-8"))
    assert sources and all(source.startswith("data:image/jpeg") for source in sources)
    with Path(directory, "per_image.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file)), texts


def test_mislabeled_training_image_ranks_first_and_names_stay_text(get_run, cli):
    run = get_run("classify")
    shutil.copytree(run.data, "d/train")
    sample = api.check(run.data).train[0]
    other_class = next(name for name in api.check(run.data).labels.names if name != sample.classes[0])
    Path("d/train", sample.classes[0], sample.path.name).rename(Path("d/train", other_class, "<i>;=1+1.png"))
    status, printed, error = cli("test", run.folder, "--data", "d", "--split", "train", "--out", "out")
    assert status == 0 and "too high" in printed, error
    (first, *others), texts = read_outputs("out")
    assert first["file"] == f"train/{other_class}/<i>;'=1+1.png"
    assert (first["error"], first["label"], first["prediction"]) == ("wrong class", other_class, sample.classes[0])
    assert float(first["error_score"]) > 0.5 and {row["error"] for row in others} == {""}
    assert f"1. train/{other_class}/<i>;=1+1.png" in texts


def test_splits_are_disjoint_and_a_missing_one_is_an_error(get_run, cli):
    run, paths = get_run("classify"), {}
    for split in ("train", "val"):
        paths[split] = {Path(path) for _, path in api.evaluate(run.folder, run.data, split=split).images}
        assert paths[split] == {sample.path for sample in getattr(api.check(run.data), split)}
    status, _, error = cli("test", run.folder, "--data", run.data, "--split", "test")
    assert status == 2 and "no labeled test split" in error
    for split, count in (("train", 1), ("val", 2), ("test", 3)):
        data_sets.write_class_directories(f"d/{split}", ["Ünï"], count)
    assert len(api.evaluate(run.folder, "d", split="test").images) == 3


def test_out_does_not_overwrite_a_users_file(get_run, cli):
    run = get_run("classify")
    data_sets.save_text("out/report.html", "mine")
    status, _, error = cli("test", run.folder, "--data", run.data, "--out", "out")
    assert status == 2 and "report.html" in error and Path("out/report.html").read_text() == "mine"


def test_detector_scores_shared_classes_and_reports_every_image(get_run):
    run = get_run("mask_rcnn")
    shutil.copytree(run.data, "d")
    content = read_json(VAL_ANNOTATIONS)
    renamed = content["categories"][0]["name"]
    content["categories"][0]["name"] = "zebra"
    data_sets.save_json(VAL_ANNOTATIONS, content)
    result = api.evaluate(run.folder, "d", out="out")
    expected = {name: row for name, row in read_json(run.folder, "per_class.json").items() if name != renamed}
    assert {name: result.per_class[name] for name in expected} == {k: pytest.approx(v) for k, v in expected.items()}
    assert result.metrics["bbox_mAP"] == pytest.approx(np.mean([row["bbox_mAP"] for row in expected.values()]))
    assert result.thresholds == read_json(run.folder, "model/config.json")["thresholds"]
    rows, texts = read_outputs("out")
    assert sorted(row["file"] for row in rows) == sorted(f"val2017/{image['file_name']}" for image in content["images"])
    assert {*expected, "Confusion matrix", "bbox_mAP_75", "bbox_AR"} <= set(texts)
    assert not any(row["prediction"] == renamed for row in rows)


def test_segmenter_ranks_a_wrong_mask_first_and_ignores_a_further_class(get_run):
    run = get_run("upernet")
    data_sets.write_mask_directories("d", (9, 4, 200, 77), 4, images="val/images", masks="val/masks")
    wrong_mask = np.asarray(Image.open("d/val/masks/2.png"))
    data_sets.save_mask("d/val/masks/2.png", np.where(wrong_mask == 9, 4, wrong_mask))
    result = api.evaluate(run.folder, "d", out="out")
    first = read_outputs("out")[0][0]
    assert [first[key] for key in ("file", "error", "label", "prediction")] == ["val/images/2.png", "missing", "4", "9"]
    paths = sorted(Path("d/val/images").iterdir())
    predicted = np.array([4, 9, 200])[[prediction.classes for prediction in api.Predictor(run.folder)(paths)]]
    masks = np.stack([Image.open(f"d/val/masks/{path.name}") for path in paths])
    assert result.metrics["mIoU"] == pytest.approx(compute_miou(predicted, masks, (4, 9, 200)))
    assert result.per_class["9"]["precision"] == pytest.approx(
        100 * (masks[(predicted == 9) & (masks != 77)] == 9).mean()
    )


def test_segmenter_is_not_scored_on_a_class_that_the_data_lacks(get_run):
    shutil.copytree(get_run("upernet").folder / "model", "model")
    data_sets.save_json("model/config.json", read_json("model/config.json") | {"label_names": ["a", "b", "c"]})
    data_sets.save_text(data_sets.write_mask_directories("d/val", (0, 1, 2), 2) / "classes.txt", "b\na\nother")
    result = api.evaluate("model", "d")
    ious = [result.per_class[name]["IoU"] for name in "abc"]
    assert ious[2] is None and result.metrics["mIoU"] == pytest.approx(np.mean(ious[:2])) and min(ious[:2]) > 40
