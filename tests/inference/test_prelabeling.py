"""`predict --format` writes the model's predictions as a data set or a table, and destroys no file."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from runs import STORED, read_json

from coatformer import api
from coatformer.data.masks import read_mask
from coatformer.data.video import Frame, VideoWriter
from coatformer.errors import NonFiniteError

pytestmark = pytest.mark.slow

DETECTOR, SEGMENTER, CLASSIFIER = (STORED.with_name("format_2") / kind for kind in ("mask_rcnn", "upernet", "classify"))
INPUT = DETECTOR.with_name("input.png")


@pytest.fixture
def inputs():
    """Map the expected stems to files of one name in two directories, and to two files that EXIF rotates."""
    paths = [Path("photos", name) for name in ("train/1.png", "masks/1.png", "rotated.jpg", "upside down.png")]
    image, exif = Image.open(INPUT), Image.Exif()
    for path, orientation in zip(paths, (1, 1, 6, 3), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        exif[0x0112], image = orientation, Image.fromarray(np.roll(image, 2, 1))
        image.rotate({1: 0, 6: 90, 3: 180}[orientation], expand=True).save(path, exif=exif, quality=95)
    return dict(zip(["train_1", "masks_1", "rotated", "upside down"], paths, strict=True))


def read_samples(inputs):
    data = api.check("out")
    samples = {sample.path.stem: sample for sample in data.train + data.val}
    assert data.problems == [] and samples.keys() == inputs.keys()
    for stem, sample in samples.items():
        actual, expected = Image.open(sample.path), ImageOps.exif_transpose(Image.open(inputs[stem]))
        assert sample.orientation == 1 and np.abs(np.subtract(actual, expected, dtype=int)).mean() < 2
    assert samples["train_1"].path.read_bytes() == inputs["train_1"].read_bytes()
    return data, samples


def read_table():
    with open("out/predictions.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_video(path, frame_count):
    with VideoWriter(Path(path)) as writer:
        for index in range(frame_count):
            writer.write_frame(Frame(Image.fromarray(np.roll(Image.open(INPUT), 3 * index, 1)), index / 10, 0.1))


@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc", "labelme"])
def test_check_reads_back_the_detections(inputs, format_name):
    api.predict(DETECTOR, "photos", "out", format=format_name, threshold=0.2)
    (data, samples), predictor = read_samples(inputs), api.Predictor(DETECTOR, threshold=0.2)
    assert data.labels.names == predictor.spec.labels.names and data.has_outlines == (format_name != "voc")
    for stem, sample in samples.items():
        prediction = predictor(inputs[stem])
        assert sample.classes == [record["label"] for record in prediction.records] != []
        for item, record, mask in zip(sample.objects, prediction.records, prediction.masks, strict=True):
            if format_name == "voc":
                assert item["bbox"] == pytest.approx(record["bbox"], abs=0.01)
            elif mask.any():
                coco = COCO()
                coco.imgs = {0: {"width": sample.size[0], "height": sample.size[1]}}
                actual = coco.annToMask(item | {"image_id": 0})
                assert (actual & mask).sum() / (actual | mask).sum() >= (1 if format_name == "coco" else 0.98)


def test_check_reads_back_the_class_maps(inputs):
    api.predict(SEGMENTER, "photos", "out", format="masks")
    (data, samples), predictor = read_samples(inputs), api.Predictor(SEGMENTER)
    assert data.labels.names == predictor.spec.labels.names
    for stem, sample in samples.items():
        np.testing.assert_array_equal(read_mask(sample.mask, data.labels), predictor(inputs[stem]).classes)


def test_train_accepts_the_data_set(inputs):
    api.predict(SEGMENTER, "photos", "out", format="masks")
    options = {"model.backbone.width": 8, "model.backbone.depths": [1, 0, 0, 0], "model.decode_head.channels": 8}
    run = api.train("upernet_coatformer_n", data="out", size=64, epochs=1, cfg_options=options)
    assert read_json(run.folder, "model/config.json")["label_names"] == ["0", "1", "2"]


def test_frames_become_images_and_unreadable_files_are_reported(cli):
    write_video("clip.mp4", 3)
    Path("broken.jpg").write_text("no image")
    arguments = ["--out", "out", "--format", "voc", "--threshold", 0.2]
    status, _, error = cli("predict", DETECTOR, "clip.mp4", "broken.jpg", *arguments)
    assert status == 2 and "broken.jpg" in error
    data = api.check("out")
    assert sorted(sample.path.name for sample in data.train + data.val) == [f"clip_00000{i}.jpg" for i in range(3)]


def test_an_image_without_detections_is_listed(cli):
    status, output, _ = cli("predict", DETECTOR, INPUT, "--out", "out", "--format", "csv", "--threshold", 1)
    assert status == 0 and f"No objects in 1 image: {INPUT}" in output
    assert [list(row.values()) for row in read_table()] == [[str(INPUT), "0", "0", "0"]]
    assert api.predict(DETECTOR, INPUT, "yolo", format="yolo", threshold=1).without_objects == [INPUT]
    assert Path("yolo/labels/input.txt").read_text() == ""


def test_a_detector_without_thresholds_counts_and_labels_only_confident_objects():
    shutil.copytree(DETECTOR, "model")
    Path("model/config.json").write_text(json.dumps(read_json("model/config.json") | {"thresholds": None}))
    scores = [record["score"] for record in api.predict("model", INPUT, "out", format="csv").records]
    expected = sum(score >= 0.5 for score in scores)
    assert sum(map(int, list(read_table()[0].values())[1:])) == expected < len(scores)
    api.predict("model", INPUT, "coco", format="coco")
    assert len(read_json("coco/annotations/instances_default.json")["annotations"]) == expected


def test_a_detectors_table_counts_each_class():
    records = api.predict(DETECTOR, INPUT, "out", format="csv", threshold=0).records
    labels, names = [record["label"] for record in records], read_json(DETECTOR, "config.json")["label_names"]
    assert labels and read_table() == [{"file": str(INPUT)} | {name: str(labels.count(name)) for name in names}]


def test_a_segmenters_table_has_each_class_fraction():
    (record,) = api.predict(SEGMENTER, INPUT, "out", format="csv").records
    (row,), mask = read_table(), np.asarray(Image.open(Path("out", record["mask"])))
    assert [float(row[name]) for name in "012"] == [(mask == value).mean() for value in range(3)]


def test_a_classifiers_table_has_a_row_per_image_or_frame_and_no_formula():
    shutil.copy(INPUT, "=1+1.png")
    write_video("clip.mp4", 2)
    records = api.predict(CLASSIFIER, ["=1+1.png", "clip.mp4"], "out", format="csv", pictures=False).records
    rows = read_table()
    positions = [("'=1+1.png", "", ""), ("clip.mp4", "0", "0.0"), ("clip.mp4", "1", "0.1")]
    assert [(row["file"], row["frame"], row["time"]) for row in rows] == positions
    assert [(row["label"], float(row["score"])) for row in rows] == [(r["label"], r["score"]) for r in records]


@pytest.mark.parametrize(
    ("model", "format_name", "expected"),
    [(CLASSIFIER, "coco", "be csv"), (SEGMENTER, "yolo", "masks or csv"), (DETECTOR, "masks", "labelme or csv")],
)
def test_a_format_for_another_task_is_refused(cli, model, format_name, expected):
    status, _, error = cli("predict", model, INPUT, "--out", "out", "--format", format_name)
    assert status == 2 and f"{expected}, not {format_name}" in error and not Path("out").exists()


def test_corrected_labels_and_a_users_table_are_never_replaced():
    api.predict(DETECTOR, INPUT, "out", format="yolo")
    paths = [Path("out/labels/input.txt"), Path("out/predictions.csv")]
    for path in paths:
        path.write_text("edited")
    for format_name in ("yolo", "csv"):
        with pytest.raises(api.UsageError, match="Pass another --out"):
            api.predict(DETECTOR, INPUT, "out", format=format_name)
    assert [path.read_text() for path in paths] == ["edited"] * 2


def test_a_failed_command_leaves_no_partial_data_set(inputs, monkeypatch):
    predict_batch = api.Predictor.predict_batch

    def fail_on_last_image(predictor, images, names):
        if names == [inputs["train_1"]]:
            raise NonFiniteError
        return predict_batch(predictor, images, names)

    monkeypatch.setattr(api.Predictor, "predict_batch", fail_on_last_image)
    with pytest.raises(NonFiniteError):
        api.predict(DETECTOR, [inputs["masks_1"], inputs["train_1"]], "out", format="voc")
    assert {path.name for path in Path("out").iterdir()} <= {".lock"}
