"""Real runs, made cheap by a very narrow backbone."""

import copy
import json
from pathlib import Path

import torch
from mmengine.registry import MODELS, DefaultScope
from torch.overrides import TorchFunctionMode

from coatformer import api
from coatformer.engine.recipes import RECIPES
from coatformer.tasks.loading import load_task
from coatformer.training.options import TrainingOptions
from coatformer.training.plan import make_plan

NARROW = {"model.backbone.width": 8, "model.backbone.depths": [1, 1, 1, 1]}
SHALLOW = NARROW | {"model.backbone.depths": [1, 0, 0, 1]}  # much of a short run's time is spent per layer
NARROW_FLAGS = ["--cfg-options", "model.backbone.width=8", "model.backbone.depths=[1,1,1,1]"]
SHALLOW_FLAGS = ["--cfg-options", "model.backbone.width=8", "model.backbone.depths=[1,0,0,1]"]
FEW_BOXES = {  # for the two-stage detectors
    "model.train_cfg.rpn_proposal.max_per_img": 20,
    "model.test_cfg.rpn.max_per_img": 20,
    "model.test_cfg.rcnn.max_per_img": 5,
}
SLIM_HEADS = {  # for Mask R-CNN
    "model.roi_head.bbox_head.fc_out_channels": 16,
    "model.roi_head.mask_head.conv_out_channels": 8,
}
STORED = Path(__file__).parent / "stored" / "format_1"
ROOT = Path(__file__).parents[1]
TOOLS = ROOT / "tools"
HEAD_OVERRIDES = {  # for small versions of the heads in configs/heads
    "retinanet": {"model.bbox_head.stacked_convs": 1, "model.test_cfg.score_thr": 0.0},
    "fcos": {"model.bbox_head.stacked_convs": 1, "model.test_cfg.score_thr": 0.0},
    "vfnet": {"model.bbox_head.stacked_convs": 1, "model.test_cfg.score_thr": 0.0},
    "rtmdet": {"model.bbox_head.exp_on_reg": True},  # otherwise its initial boxes have no area
    "dino": {"model.encoder.num_layers": 1, "model.decoder.num_layers": 1, "model.num_queries": 20}
    | {"model.test_cfg.max_per_img": 20},
    "mask2former": {
        "model.panoptic_head.pixel_decoder.encoder.num_layers": 1,
        "model.panoptic_head.transformer_decoder.num_layers": 1,
        "model.train_cfg.num_points": 64,
    },
    "deeplabv3plus": {"model.decode_head.channels": 16, "model.auxiliary_head.channels": 16},
}


def read_json(*path):
    return json.loads(Path(*path).read_bytes())


def train_classifier(**options):
    """Train a narrow classifier on the data root `d`, into the work directory `run`."""
    arguments = dict(data="d", size=32, epochs=2, batch_size=4, work_dir="run") | options
    return api.train("classify_coatformer_n", **arguments | {"cfg_options": NARROW | options.get("cfg_options", {})})


def train_shallow_classifier(**options):
    return train_classifier(**options | {"cfg_options": SHALLOW | options.get("cfg_options", {})})


def get_small_overrides(kind):
    return SHALLOW | (FEW_BOXES if "rcnn" in kind else {})


def create_plan(config, **keywords):
    options = TrainingOptions(**keywords)
    return make_plan(load_task(config, options.cfg_options | {"work_dir": "run"}), options)


def write_derived_config(base, text):
    Path("mine.py").write_text(f"_base_ = [{str(RECIPES / f'{base}.py')!r}]\n{text}")
    return "mine.py"


class SkipInitialization(TorchFunctionMode):
    """On the meta device, random fills have no effect and run as slow Python code."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


def build_on_meta_device(cfg):
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")), torch.device("meta"), SkipInitialization():
        return MODELS.build(copy.deepcopy(cfg.model))
