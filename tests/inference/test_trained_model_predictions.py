"""Prediction with trained models: invariance, output paths, and agreement with OpenMMLab's inference."""

from pathlib import Path

import data_sets
import numpy as np
import pytest
from PIL import Image
from runs import read_json

from coatformer import api
from coatformer.data.images import read_image

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "upernet"])
def test_prediction_is_independent_of_other_inputs_and_exif_orientation(get_run, kind):
    run = get_run(kind)
    source = api.check(run.data).val[0].path
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("both").mkdir()
    read_image(source).rotate(90, expand=True).save("both/a.png", exif=exif)
    data_sets.write_noise_image("both/large.png", (300, 120))
    Path("reference").mkdir()
    read_image(source).save("reference/a.png")
    if kind == "classify":  # it batches its inputs, and the rounding of a matmul depends on the batch size
        data_sets.write_noise_image("reference/other.png")
    expected, actual = (
        [r | {"file": ""} for r in api.predict(run.folder, name, f"{name}_out").records if r["file"] == f"{name}/a.png"]
        for name in ("reference", "both")
    )
    assert actual == expected != []
    if kind == "upernet":
        assert np.array_equal(*(Image.open(f"{name}_out/{actual[0]['mask']}") for name in ("reference", "both")))
    elif kind == "classify":
        assert api.Predictor(run.folder)(source).records[0]["score"] == pytest.approx(actual[0]["score"], abs=1e-6)


def test_outputs_are_distinct_and_overwrite_no_input(get_run, cli):
    inputs = [
        data_sets.write_noise_image(f"in/{name}")
        for name in ("a/1.jpg", "b/1.jpg", "a/1.png", "pictures/mine.png", "x" * 250 + ".png")
    ]
    before = data_sets.read_all_files("in")
    for _ in range(2):  # the second time, the first results lie among the inputs
        assert cli("predict", get_run("upernet").folder, "in", "--out", "in")[0] == 0
        records = read_json("in/predictions.json")
        assert sorted(record["file"] for record in records) == sorted(map(str, inputs))
        assert len({record["mask"] for record in records}) == len(list(Path("in/pictures").rglob("*.jpg"))) == 5
    assert before.items() <= data_sets.read_all_files("in").items()

    data_sets.write_noise_image("theirs/pictures/1.jpg.jpg")
    data_sets.save_json("others/predictions.json", {"mine": 1})
    for out in ("theirs", "others"):
        status, _, error = cli("predict", get_run("upernet").folder, "in/a/1.jpg", "--out", out)
        assert status == 2 and "overwrite" in error


def test_unreadable_images_are_reported_and_others_predicted(get_run, cli):
    data_sets.write_noise_image("in/good.png")
    Path("in/bad.jpg").write_text("not a photo")
    data_sets.write_noise_image("in/strip.png", (2000, 3))
    status, _, error = cli("predict", get_run("upernet").folder, "in", "--out", "out")
    assert status == 2 and "in/bad.jpg" in error and "in/strip.png" in error
    assert [record["file"] for record in read_json("out/predictions.json")] == ["in/good.png"]


@pytest.mark.parametrize("kind", ["mask_rcnn", "upernet"])
def test_predictions_match_openmmlab_inference(get_run, kind):
    from mmdet.apis import inference_detector, init_detector
    from mmseg.apis import inference_model, init_model

    run = get_run(kind)
    files, image = (
        (str(run.folder / "config.py"), str(run.folder / "best.pth")),
        str(api.check(run.data).val[0].path),
    )
    actual = api.Predictor(run.folder, threshold=0)(image)
    if kind == "upernet":
        assert np.array_equal(inference_model(init_model(*files, "cpu"), image).pred_sem_seg.data[0], actual.classes)
    else:
        expected = inference_detector(init_detector(*files, device="cpu"), image).pred_instances
        assert expected.scores.tolist() == pytest.approx([record["score"] for record in actual.records], abs=1e-5)
