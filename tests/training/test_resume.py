"""Resuming a run, and the changes that prevent it."""

import shutil
from pathlib import Path

import data_sets
import pytest
import torch
from runs import NARROW, SHALLOW, SHALLOW_FLAGS, STORED, read_json, train_classifier, train_shallow_classifier
from safetensors.torch import load_file, save_file

from coatformer import api
from coatformer.engine.recipes import load_recipe
from coatformer.engine.runner import list_checkpoints
from coatformer.openmmlab.datasets import LoadUprightImage

pytestmark = pytest.mark.slow

CLASSIFY = ["classify_coatformer_n", "--data", "d", "--size", "32", "--batch-size", "4", "--work-dir", "run"]


def test_random_initialization_persists_in_saved_config_and_resume():
    options = dict(data=data_sets.write_class_directories("d"), size=32, work_dir="run")
    api.train("classify_coatformer_n", weights="none", epochs=1, batch_size=8, **options)
    api.train("run/config.py", work_dir="again")
    assert Path("run/model/model.safetensors").read_bytes() == Path("again/model/model.safetensors").read_bytes()
    api.train("classify_coatformer_n", resume=True, epochs=2, batch_size=8, **options)
    assert load_recipe("run/config.py").load_from is None
    assert read_json("run/model/config.json")["origin"]["start"] is None


def test_resume_does_not_need_initial_weights():
    shutil.copytree(STORED / "classify", "start")
    tiny = NARROW | {"model.backbone.width": 4}
    options = dict(
        data=data_sets.write_class_directories("d"), size=32, work_dir="run", weights="start", cfg_options=tiny
    )
    api.train("classify_coatformer_n", epochs=1, **options)
    shutil.rmtree("start")
    api.train("classify_coatformer_n", epochs=2, resume=True, **options)
    assert load_recipe("run/config.py").load_from == str(Path("start").absolute())


def test_resume_rejects_different_teacher_of_same_shape():
    shutil.copytree(STORED / "classify", "teacher")
    base_options = SHALLOW | {"model.teacher.model_name": "teacher"}
    options = dict(data=data_sets.write_class_directories("d"), size=32, work_dir="run", cfg_options=base_options)
    api.train("distill_coatformer_n", epochs=1, **options)
    weights = load_file("teacher/model.safetensors")
    save_file(weights | {"head.fc.weight": -weights["head.fc.weight"]}, "other.safetensors")
    Path("other.safetensors").replace("teacher/model.safetensors")
    with pytest.raises(api.UsageError, match="differs from its run in the teacher"):
        api.train("distill_coatformer_n", epochs=2, resume=True, **options)


def test_format_1_run_resumes_with_center_crop():
    shutil.copytree(STORED / "run", "run")
    for epochs in (2, 3):
        train_classifier(
            data=STORED / "data", epochs=epochs, batch_size=4, resume=True, cfg_options={"model.backbone.width": 4}
        )
        assert read_json("run/model/config.json")["pretrained_cfg"]["crop_mode"] == "center"


@pytest.fixture
def data():
    return data_sets.write_class_directories("d")


def test_existing_run_is_never_overwritten(data, cli):
    train_shallow_classifier()
    before = data_sets.read_all_files("run")
    status, _, error = cli("train", *CLASSIFY)
    assert status == 2 and "--resume" in error and "--work-dir" in error
    status, _, error = cli("train", *CLASSIFY, "--resume", "--size", "64", *SHALLOW_FLAGS)
    assert status == 2 and "cannot resume" in error
    assert data_sets.read_all_files("run") == before


def test_resume_keeps_finished_run_and_extends_longer_one(data):
    first = train_shallow_classifier(resume=True)
    weights = Path("run/model/model.safetensors").read_bytes()
    Path("run/model/README.md").write_text("my own words")
    Path("run").rename("moved")
    assert train_shallow_classifier(resume=True, work_dir="moved").metrics == first.metrics
    assert Path("moved/model/model.safetensors").read_bytes() == weights
    assert Path("moved/model/README.md").read_text() == "my own words"

    train_shallow_classifier(
        resume=True, work_dir="moved", epochs=6, cfg_options={"default_hooks.checkpoint.max_keep_ckpts": 9}
    )
    train_shallow_classifier(epochs=6, cfg_options={"default_hooks.checkpoint.max_keep_ckpts": 9})
    assert Path("moved/README.before_iteration_4.md").read_text() == "my own words"
    assert "top1" in Path("moved/model/README.md").read_text()
    resumed, uninterrupted = (torch.load(f"{directory}/epoch_4.pth") for directory in ("moved", "run"))
    assert resumed["meta"]["iter"] == 8
    learning_rates = [checkpoint["optimizer"]["param_groups"][0]["lr"] for checkpoint in (resumed, uninterrupted)]
    assert learning_rates[0] == pytest.approx(learning_rates[1]) and learning_rates[0] > 0


def test_iteration_based_resume_skips_earlier_batches_without_loading(monkeypatch):
    data_sets.write_mask_directories("d", count=10)
    loaded, load = [], LoadUprightImage.__call__
    monkeypatch.setattr(
        LoadUprightImage, "__call__", lambda self, results: loaded.append(results["img_path"]) or load(self, results)
    )
    options = SHALLOW | {
        "train_cfg.max_iters": 3,
        "default_hooks.checkpoint.interval": 1,
        "train_dataloader.num_workers": 0,
    }
    options |= {"model.decode_head.channels": 8, "model.auxiliary_head.channels": 8}
    base_options = dict(data="d", size=32, work_dir="run", cfg_options=options)
    api.train("upernet_coatformer_t", **base_options)
    uninterrupted = loaded[:]
    loaded.clear()
    Path("run/iter_3.pth").unlink()
    api.train("upernet_coatformer_t", resume=True, **base_options)
    assert loaded[:4] == uninterrupted[4:8]  # the third batch, then the validation images


def test_resume_with_another_batch_size_keeps_schedule_progress(data):
    train_shallow_classifier(epochs=2, batch_size=2)
    train_shallow_classifier(epochs=4, batch_size=8, resume=True)
    assert "after iteration 2 of 4" in Path("run/train.log").read_text()
    with pytest.raises(api.UsageError, match="past the end"):
        train_shallow_classifier(epochs=3, resume=True)


def test_resume_from_earlier_checkpoint_supersedes_later_ones(data):
    keep = {"default_hooks.checkpoint.max_keep_ckpts": 9}
    train_shallow_classifier(epochs=3, cfg_options=keep)
    later = Path("run/epoch_3.pth").read_bytes()
    train_shallow_classifier(epochs=2, resume="run/epoch_1.pth", cfg_options=keep)
    assert list_checkpoints(Path("run"))[-1].name == "epoch_2.pth"
    assert Path("run/superseded_epoch_3.pth").read_bytes() == later


def test_run_identifies_its_images_in_presplit_data(cli):
    for split in ("d/train", "d/val", "other/train", "other/val"):
        data_sets.write_class_directories(split)
    train_shallow_classifier(epochs=1)
    with pytest.raises(api.UsageError, match="differs from its run in the images"):
        train_shallow_classifier(data="other", resume=True)
    assert "trained on all of these images" in cli("test", "run", "--data", "d/train")[2]
    assert cli("test", "run", "--data", "d")[0] == 0
