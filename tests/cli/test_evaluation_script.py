"""`tools/test.py`: saved configs and recipes, test-time augmentation, `--out` and `--show-dir`."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import data_sets
import numpy as np
import pytest
import torch
from PIL import Image
from reference_metrics import compute_miou
from runs import NARROW, NARROW_FLAGS, read_json, write_derived_config

from coatformer import api
from coatformer import cli as entries
from coatformer.data.images import read_image
from coatformer.inference.model import load_inference_model
from coatformer.weights.store import open_model

pytestmark = pytest.mark.slow

KINDS = ["classify", "mask_rcnn", "cascade_mask_rcnn", "upernet"]


@pytest.mark.parametrize("kind", KINDS)
def test_script_accepts_saved_config_or_recipe(get_run, cli, kind):
    run = get_run(kind)
    before, checkpoint = data_sets.read_all_files(run.folder), run.folder / "best.pth"
    saved = [run.folder / "config.py", checkpoint, "--out", "raw.pkl", "--show-dir", "shown"]
    recipe = [f"{kind}_coatformer_n", checkpoint, "--data", run.data, "--cfg-options"]
    for arguments in (saved, [*recipe, *(f"{key}={value}".replace(" ", "") for key, value in NARROW.items())]):
        status, printed, error = cli(*arguments, "--json", entry=entries.test_script)
        assert status == 0, error
        assert json.loads(printed) == pytest.approx(run.metrics)
    assert [read_json(path) for path in Path("work_dirs/tests").glob("*/metrics.json")] == [
        pytest.approx(run.metrics)
    ] * 2
    assert len(pickle.loads(Path("raw.pkl").read_bytes())) == len(list(Path("shown/pictures").rglob("*.jpg"))) > 0
    assert data_sets.read_all_files(run.folder) == before


def test_tta_averages_over_horizontal_flip(get_run, cli):
    run = get_run("upernet")
    arguments = [run.folder / "config.py", run.folder, "--tta", "--show-dir", "shown", "--json"]
    status, printed, error = cli(*arguments, entry=entries.test_script)
    assert status == 0, error
    model, predicted_masks, true_masks = load_inference_model(open_model(run.folder)), [], []
    for record in read_json("shown/predictions.json"):
        inputs, samples = model.preprocess_images(read_image(record["file"]))
        with torch.no_grad():
            plain, mirrored = (
                model.module(x, copy.deepcopy(samples), "predict")[0].seg_logits.data for x in (inputs, inputs.flip(-1))
            )
        expected = np.array([4, 9, 200])[(plain.softmax(0) + mirrored.flip(-1).softmax(0)).argmax(0)]
        assert (np.asarray(Image.open(Path("shown", record["mask"]))) == expected).mean() > 0.999
        predicted_masks.append(expected)
        true_masks.append(Image.open(run.data / "masks" / Path(record["file"]).name))
    expected_miou = compute_miou(np.stack(predicted_masks), np.stack(true_masks), (4, 9, 200))
    assert json.loads(printed)["mIoU"] == pytest.approx(expected_miou, abs=0.2)


def test_show_dir_matches_scored_predictions_of_bare_checkpoint(get_run, cli):
    run = get_run("upernet")
    torch.save({"state_dict": torch.load(run.folder / "epoch_8.pth")["state_dict"]}, "bare.pth")
    options = ["--data", run.data, "--ignore-index", 11, "--size", 32, "--show-dir", "shown", "--out", "raw.pkl"]
    assert cli(run.folder / "config.py", "bare.pth", *options, entry=entries.test_script)[0] == 0
    scored = {
        Path(r["img_path"]).name: r["pred_sem_seg"]["data"][0] for r in pickle.loads(Path("raw.pkl").read_bytes())
    }
    drawn = {Path(r["file"]).name: Image.open(Path("shown", r["mask"])) for r in read_json("shown/predictions.json")}
    assert drawn.keys() == scored.keys() and len(drawn) == 2
    assert all(np.array_equal(drawn[name], np.array([4, 9, 200])[scored[name]]) for name in drawn)


def test_batch_size_does_not_change_predictions(get_run, cli):
    run = get_run("mask_rcnn")
    shutil.copytree(run.data, "d")
    content = read_json("d/annotations/instances_val2017.json")
    content["images"].append(dict(id=99, file_name=data_sets.write_noise_image("d/val2017/wide.png", (200, 64)).name))
    data_sets.save_json("d/annotations/instances_val2017.json", content)
    scores = []
    for batch in (1, 5):
        options = ["--data", "d", "--out", "raw.pkl", "--cfg-options", f"test_dataloader.batch_size={batch}"]
        assert cli(run.folder / "config.py", run.folder, *options, entry=entries.test_script)[0] == 0
        scores.append(
            [image["pred_instances"]["scores"].tolist() for image in pickle.loads(Path("raw.pkl").read_bytes())]
        )
    assert scores[0] == scores[1] and any(scores[0])


def test_format_only_writes_results_with_the_ids_of_the_annotation_file(get_run, cli):
    """As for COCO's test-dev, the file has no annotations. Its ids and its order of classes are not the model's."""
    run = get_run("mask_rcnn")
    content = read_json(run.data, "annotations/instances_val2017.json")
    images = [image | {"id": 500 - 7 * image["id"]} for image in content["images"]]
    categories = [category | {"id": 40 + i} for i, category in enumerate(content["categories"])]
    data_sets.save_json("info.json", {"images": images, "categories": categories})
    dataset = dict(
        ann_file=str(Path("info.json").resolve()), data_root=str(run.data), metainfo=dict(classes=data_sets.NAMES)
    )
    evaluator = dict(ann_file="info.json", format_only=True, outfile_prefix="submission/results")
    config = write_derived_config(
        "mask_rcnn_coatformer_n", f"test_dataloader = dict(dataset={dataset!a})\ntest_evaluator = {evaluator}"
    )
    heads = [f"model.roi_head.{head}_head.num_classes=3" for head in ("bbox", "mask")]
    status, _, error = cli(config, run.folder, "--size", 64, *NARROW_FLAGS, *heads, entry=entries.test_script)
    assert status == 0, error
    category_ids, predictor = {c["name"]: c["id"] for c in categories}, api.Predictor(run.folder, threshold=0)
    expected = [
        (image["id"], category_ids[record["label"]], record)
        for image in images
        for record in predictor(run.data / "val2017" / image["file_name"]).records
    ]
    for iou_type, key in (("bbox", "bbox"), ("segm", "segmentation")):
        actual = [(r["image_id"], r["category_id"], r[key]) for r in read_json(f"submission/results.{iou_type}.json")]
        assert actual == [(*ids, record[key]) for *ids, record in expected] != []
    status, _, error = cli(
        config,
        run.folder,
        "--data",
        run.data,
        "--cfg-options",
        "test_evaluator.format_only=True",
        entry=entries.test_script,
    )
    assert status == 2 and "numbers the images anew" in error
