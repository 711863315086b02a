"""`Predictor` and `predict`: input types, thresholds, videos and the output directory."""

import shutil
from pathlib import Path

import cv2
import data_sets
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from pycocotools import mask as rle
from runs import STORED, read_json
from safetensors.torch import load_file, save_file

from coatformer import api
from coatformer.runtime.atomic import lock_directory
from coatformer.weights.spec import ModelSpec

INPUT = STORED / "input.png"


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "upernet"])
def test_paths_images_arrays_and_lists_give_equal_predictions(kind):
    predictor, image = api.Predictor(STORED / kind, device="cpu"), Image.open(INPUT)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save("turned.png", exif=exif)
    inputs, field = (
        [INPUT, image, np.asarray(image), Image.open("turned.png")],
        "boxes" if "rcnn" in kind else "probabilities",
    )
    first, listed = predictor(str(INPUT)), predictor(inputs)
    for prediction in listed:
        np.testing.assert_allclose(getattr(prediction, field), getattr(first, field), atol=1e-5)
    assert len({visualization.tobytes() for visualization in predictor.draw(inputs, listed)}) == 1


@pytest.mark.slow
def test_detection_arrays_match_records_and_threshold():
    everything = api.Predictor(STORED / "mask_rcnn")(INPUT)
    threshold = float(np.median(everything.scores))
    predictor = api.Predictor(STORED / "mask_rcnn", threshold=threshold)
    prediction = predictor(INPUT)
    assert (
        prediction.records
        == [record for record in everything.records if record["score"] >= threshold]
        != everything.records
    )
    for record, box, score, label, mask in zip(
        prediction.records, prediction.boxes, prediction.scores, prediction.labels, prediction.masks, strict=True
    ):
        assert [*box[:2], *(box[2:] - box[:2]), score] == pytest.approx([*record["bbox"], record["score"]], abs=1e-4)
        assert predictor.spec.labels.names[label] == record["label"]
        assert np.array_equal(mask, rle.decode(record["segmentation"]))
    nothing = api.Predictor(STORED / "mask_rcnn", threshold=1)(INPUT)
    assert (nothing.boxes.shape, nothing.masks.shape) == ((0, 4), (0, 64, 96))


@pytest.mark.parametrize("kind", ["classify", "backbone"])
def test_embeddings_equal_timm_pooled_features(kind):
    network = timm.create_model(f"local-dir:{STORED / kind}", pretrained=True).eval()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(Image.open(INPUT))[None]
    expected = network.forward_head(network.forward_features(x), pre_logits=True)[0]
    torch.testing.assert_close(
        torch.tensor(api.Predictor(STORED / kind)(INPUT).embedding), expected, atol=1e-4, rtol=1e-4
    )


def test_imagenet_labels_have_readable_captions():
    config = dict(architecture="resnet18", num_classes=1000, pretrained_cfg=dict(tag="a1_in1k"))
    spec = ModelSpec.from_json(config, "config.json")
    assert spec.get_caption(spec.labels.names[985]) == "daisy"


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("classify", "head.fc.bias"),
        ("mask_rcnn", "rpn_head.rpn_cls.bias"),
        ("upernet", "backbone.net.stem.first.conv.weight"),
    ],
)
def test_non_finite_output_error_names_image(kind, key):
    shutil.copytree(STORED / kind, "model")
    weights = load_file(STORED / kind / "model.safetensors")
    save_file(weights | {key: weights[key] * torch.nan}, "model/model.safetensors")
    with pytest.raises(api.UsageError, match=r"input\.png are not finite"):
        api.Predictor("model")([INPUT, INPUT])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classify", "upernet"])
def test_video_gives_frame_records_and_annotated_video(cli, kind):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (96, 64))
    for shift in range(5):
        writer.write(np.roll(cv2.imread(str(INPUT)), shift, 1))
    writer.release()
    Path("broken.mp4").write_text("no video")
    for _ in range(2):
        status, _, error = cli("predict", STORED / kind, "clip.avi", "broken.mp4", "--out", "out")
        assert status == 2 and "broken.mp4: not a video" in error
    records = read_json("out/predictions.json")
    assert [record["frame"] for record in records] == list(range(5))
    assert [record["time"] for record in records] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    assert all(Path("out", record.get("mask", "")).exists() for record in records)
    drawn = cv2.VideoCapture("out/pictures/clip.avi.mp4")
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (5, 10)


@pytest.mark.slow
def test_command_applies_and_validates_options(cli):
    options = ["--threshold", 0, "--size", 128, "--device", "cpu", "--no-pictures"]
    for extra_arguments in ([], options):
        assert cli("predict", STORED / "mask_rcnn", INPUT, "--out", "out", *extra_arguments)[0] == 0
        assert any(Path("out/pictures").glob("*.jpg")) == (not extra_arguments)
    larger, usual = (api.Predictor(STORED / "mask_rcnn", size=size)(INPUT).scores.tolist() for size in (128, None))
    assert [record["score"] for record in read_json("out/predictions.json")] == larger != usual
    for option, value in (("--threshold", 2), ("--device", "abacus"), ("--size", 1)):
        status, _, error = cli("predict", STORED / "mask_rcnn", INPUT, "--out", "out", option, value)
        assert status == 2 and option.strip("-") in error


@pytest.mark.slow
def test_earlier_and_edited_results_are_backed_up():
    model, mask = STORED / "upernet", Path("out/masks/1.png.png")
    api.predict(model, data_sets.write_noise_image("monday/1.png"), "out")
    mask.write_text("corrected")
    monday = {path: content for path, content in data_sets.read_all_files("out").items() if path.name[0] != "."}
    data_sets.write_noise_image("tuesday/1.png")
    for _ in range(2):
        api.predict(model, "tuesday", "out")
    assert {path: Path(f"{path}.~1~").read_bytes() for path in monday} == monday
    assert not list(Path("out").rglob("*.~2~")) and Image.open(mask).size == Image.open("tuesday/1.png").size

    Path("out/masks/2.png.png").write_text("mine")
    with pytest.raises(api.UsageError, match="which is yours"):
        api.predict(model, data_sets.write_noise_image("2.png"), "out")
    assert Path("out/masks/2.png.png").read_text() == "mine"
    with lock_directory(Path("busy"), ""), pytest.raises(api.UsageError, match="another command"):
        api.predict(model, "tuesday", "busy")


def test_outputs_in_data_root_are_ignored_and_symlink_loop_is_reported(cli):
    data_sets.write_class_directories("pets")
    Path("loop.png").symlink_to("loop.png")
    status, _, error = cli("predict", STORED / "classify", "pets", "loop.png", "--out", "pets/results")
    assert status == 2 and "loop.png" in error
    assert api.check("pets").labels.names == ["cat", "dog"]
    status, printed, _ = cli("check", "pets", "--out", "loop.png/checks")
    assert status == 0 and "No contact sheet" in printed


def test_threshold_equals_filtering_afterwards():
    model, image = STORED / "mask_rcnn", STORED / "input.png"
    everything = api.Predictor(model, threshold=0)(image)
    middle = float(np.sort(everything.scores)[len(everything.scores) // 2])
    confident = api.Predictor(model, threshold=middle)(image)
    assert 0 < len(confident.scores) < len(everything.scores)
    np.testing.assert_allclose(confident.boxes, everything.boxes[everything.scores >= middle], atol=1e-4)
    np.testing.assert_array_equal(confident.masks, everything.masks[everything.scores >= middle])
