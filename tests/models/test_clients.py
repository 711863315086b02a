"""Third-party libraries, with the examples that docs/clients.md gives for them."""

import re
import subprocess
import sys
from pathlib import Path

import data_sets
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import timm
import timm.optim
import torch
from PIL import Image
from runs import NARROW

from coatformer import api

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "clients.md").read_text(encoding="utf-8")


def read_example(heading):
    return re.search(rf"^## {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)[1]


def run_example(heading):
    namespace = {}
    exec(read_example(heading), namespace)
    return namespace


def compute_pretrained_features(x):
    return timm.create_model("coatformer_n", pretrained=True, features_only=True).eval()(x)


def test_timm_script_checkpoint_round_trip():
    unset = dict.fromkeys(["drop_path_rate", "drop_block_rate", "global_pool", "bn_momentum", "bn_eps"])
    model = timm.create_model("coatformer_n", True, in_chans=3, num_classes=4, drop_rate=0.0, scriptable=False, **unset)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05, layer_decay=0.8)
    average, x = timm.utils.ModelEmaV3(model, decay=0.5), torch.randn(2, 3, 64, 64)
    model(x).sum().backward()
    optimizer.step()
    average.update(model)
    timm.utils.CheckpointSaver(model, optimizer, model_ema=average, checkpoint_dir=".").save_checkpoint(0, 1.0)

    reloaded = timm.create_model("coatformer_n", num_classes=4, in_chans=3, global_pool=None, scriptable=False)
    assert timm.models.resume_checkpoint(reloaded, "last.pth.tar") == 1
    timm.models.load_checkpoint(reloaded, "model_best.pth.tar", use_ema=True)
    reloaded = timm.utils.reparameterize_model(reloaded).to(memory_format=torch.channels_last).eval()
    torch.testing.assert_close(reloaded(x), average.module(x), rtol=1e-3, atol=1e-4)
    assert (
        timm.data.resolve_data_config({}, model=reloaded)["input_size"]
        == timm.get_pretrained_cfg("coatformer_n").input_size
    )


def test_segmentation_models_pytorch():
    model, x = run_example("segmentation_models_pytorch")["model"], torch.randn(2, 3, 64, 96)
    model(x).sum().backward()
    assert model(x).shape == (2, 5, 64, 96) and all(p.grad is not None for p in model.encoder.parameters())
    small = smp.Unet("tu-coatformer_n", encoder_weights="imagenet").eval()
    torch.testing.assert_close(small.encoder(x)[2:], compute_pretrained_features(x))


@pytest.mark.parametrize("decoder", sorted(smp.MODEL_ARCHITECTURES_MAPPING))
def test_every_smp_decoder_trains_with_its_defaults(decoder):
    model = smp.create_model(decoder, "tu-coatformer_n", None, classes=3, width=8, depths=(1, 1, 1, 1))
    side = 128 if decoder == "pan" else 64  # PAN halves the map at stride 16 three more times
    logits = model(torch.randn(2, 3, side, side))
    logits.square().mean().backward()
    assert logits.shape == (2, 3, side, side)
    unused = ("model.norm.", "model.head.")  # DPT keeps the whole classifier, and reads only its stages
    gradients = [p.grad for name, p in model.encoder.named_parameters() if not name.startswith(unused)]
    assert gradients and all(grad is not None and grad.isfinite().all() for grad in gradients)


def test_finer_maps():
    maps = run_example("Finer maps")["backbone"](torch.randn(1, 3, 32, 32))
    assert [32 // stage.shape[-1] for stage in maps] == [4, 8, 8, 8]


def test_transformers():
    backbone, x = run_example("transformers")["backbone"].eval(), torch.randn(1, 3, 64, 64)
    assert backbone.channels == [32, 64, 128, 256]
    torch.testing.assert_close(list(backbone(x).feature_maps), compute_pretrained_features(x))


def test_det_inferencer():
    run = api.train("mask_rcnn_coatformer_n", data=data_sets.write_shapes("d"), size=64, epochs=12, cfg_options=NARROW)
    Image.open("d/val2017/0001.png").save("photo.jpg")
    (predictions,) = run_example("DetInferencer")["result"]["predictions"]
    records = api.Predictor(run.folder, threshold=0)("photo.jpg").records
    assert records and predictions["scores"] == pytest.approx([record["score"] for record in records], abs=1e-3)
    assert predictions["labels"][0] == api.Predictor(run.folder).spec.labels.names.index(records[0]["label"])
    assert Path("results/vis/photo.jpg").is_file()


def test_mmseg_inferencer():
    run = api.train(
        "upernet_coatformer_n",
        data=data_sets.write_mask_directories("d"),
        size=64,
        epochs=12,
        batch_size=2,
        cfg_options=NARROW,
    )
    Image.open("d/images/0.png").save("photo.jpg")
    classes = run_example("MMSegInferencer")["result"]["predictions"]
    assert (classes == api.Predictor(run.folder)("photo.jpg").classes).mean() > 0.999 and len(np.unique(classes)) == 3
    assert list(Path("results/vis").iterdir())


def test_stock_mmdet_config_with_only_its_backbone_swapped():
    """In a script of the user's own, with mmengine's Runner, mmdet's metric and a resume from mmengine's checkpoint."""
    data_sets.draw_shapes(Path("data/coco"), 2, 2, 64)
    Path("mine.py").write_text(read_example("A stock MMDetection config"))
    script = """
import coatformer.openmmlab
from mmengine import Config
from mmengine.runner import Runner
for epochs in (1, 2):
    cfg = Config.fromfile("mine.py")
    cfg.merge_from_dict({"work_dir": "run", "resume": True, "train_cfg.max_epochs": epochs})
    cfg.merge_from_dict({"model.train_cfg.rcnn.sampler.num": 8, "model.test_cfg.rpn.max_per_img": 8})  # for speed
    cfg.model.test_cfg.rcnn.update(score_thr=0, max_per_img=8)  # the metric gets detections from any initialization
    cfg.model.roi_head.bbox_head.num_classes = cfg.model.roi_head.mask_head.num_classes = 3
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.num_workers, loader.persistent_workers = 0, False
        loader.dataset.metainfo = dict(classes=("disc", "triangle", "star"))
        next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = (64, 64)
    Runner.from_cfg(cfg).train()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "resumed epoch: 1" in result.stdout and "tensors from coatformer_n" in result.stdout
    assert "Epoch(val) [2]" in result.stdout
