"""Score thresholds by class name."""

import pytest
from runs import STORED, read_json

from coatformer import api

MODELS = STORED.with_name("format_2")
INPUT = MODELS / "input.png"


@pytest.mark.slow
def test_a_class_threshold_filters_only_that_class(cli):
    records = api.Predictor(MODELS / "mask_rcnn", threshold=0)(INPUT).records
    name = records[0]["label"]
    arguments = ["--threshold", f"{name}=1", "--threshold", 0, "--no-pictures"]
    assert cli("predict", MODELS / "mask_rcnn", INPUT, "--out", "out", *arguments)[0] == 0
    expected = [record["score"] for record in records if record["label"] != name]
    assert [record["score"] for record in read_json("out/predictions.json")] == expected != []


@pytest.mark.slow
def test_other_classes_keep_the_models_thresholds():
    stored = read_json(MODELS, "mask_rcnn/config.json")["thresholds"]
    predictor = api.Predictor(MODELS / "mask_rcnn", threshold={"U\u0308ni\u0308": 0.1})
    assert predictor.spec.thresholds == [*stored[:2], 0.1]
    assert read_json(STORED, "mask_rcnn/config.json").get("thresholds") is None
    name = read_json(STORED, "mask_rcnn/config.json")["label_names"][0]
    assert api.Predictor(STORED / "mask_rcnn", threshold={name: 0.1}).spec.thresholds == [0.1, 0.5, 0.5]


def test_a_runner_up_has_its_own_threshold():
    (record,) = api.Predictor(MODELS / "classify")(INPUT).records
    for name, expected in ((record["label"], record["runners_up"]), (record["runners_up"][0]["label"], [])):
        assert api.Predictor(MODELS / "classify", threshold={name: 1})(INPUT).records[0]["runners_up"] == expected


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("classify", "cats=0.5", "Did you mean cat?"),
        ("classify", "cat=50", "from 0 to 1"),
        ("classify", "cat=nan", "from 0 to 1"),
        ("classify", "cat", "such as cat=0.5"),
        ("upernet", "1=0.5", "have a threshold are: none"),
    ],
)
def test_an_invalid_threshold_is_refused(cli, kind, value, message):
    status, _, error = cli("predict", MODELS / kind, INPUT, "--out", "out", "--threshold", value)
    assert status == 2 and message in error
