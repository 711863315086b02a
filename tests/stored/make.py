"""Write a new set of fixtures, when the format version rises: python tests/stored/make.py tests/stored/format_N

Existing sets are never overwritten. Their models are tiny, and trained on synthetic images from random weights.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

from coatformer import api

sys.path += [str(Path(__file__).resolve().parents[1] / name) for name in ("", "weights")]
import data_sets
from runs import read_json
from test_stored_formats import KINDS, RUN, TINY, compute_outputs

target = Path(sys.argv[1]).resolve()
target.mkdir()
os.chdir(tempfile.mkdtemp())

detector = {f"model.{key}": 8 for key in ("neck.out_channels", "rpn_head.in_channels", "rpn_head.feat_channels")}
for key in ("bbox_roi_extractor.out_channels", "mask_roi_extractor.out_channels", "mask_head.in_channels"):
    detector[f"model.roi_head.{key}"] = 8
detector |= {"model.roi_head.mask_head.conv_out_channels": 8, "model.test_cfg.rcnn.max_per_img": 5}
box_head = {"in_channels": 8, "fc_out_channels": 16}
FAST = {"optim_wrapper.optimizer.lr": 0.02, "default_hooks.checkpoint.interval": 40, "train_cfg.val_interval": 40}
OVERRIDES = {
    "classify": {},
    "mask_rcnn": detector | {f"model.roi_head.bbox_head.{key}": value for key, value in box_head.items()},
    "cascade_mask_rcnn": detector
    | {f"model.roi_head.bbox_head.{i}.{key}": value for i in range(3) for key, value in box_head.items()},
    "upernet": {"model.decode_head.channels": 8},
    "backbone": {"model.teacher.model_name": "classify"},
}

image = Image.new("RGB", (96, 64))
image.paste(Image.open(data_sets.write_mask_directories("stripes") / "images" / "0.png").resize((32, 64)), (64, 0))
image.paste(Image.open(data_sets.write_shapes("scene") / "val2017" / "0001.png"))
image.save(target / "input.png")
for kind in KINDS:
    recipe = f"{'distill' if kind == 'backbone' else kind}_coatformer_n"
    data = data_sets.write_data_set_for_recipe(kind, f"{kind}_data")
    api.train(recipe, data=data, size=64, epochs=40, work_dir=kind, cfg_options=TINY | FAST | OVERRIDES[kind])
    shutil.copytree(Path(kind, "model"), target / kind)
config = read_json(target, "cascade_mask_rcnn/config.json")
config["preprocessing"] |= {"factor": 1.0, "overlap": 24}  # two tiles
data_sets.save_json(target / "cascade_mask_rcnn/config.json", config)
for kind in ("classify", "mask_rcnn", "upernet"):
    api.export(target / kind, target / f"{kind}.onnx")
outputs = {f"{name}.{key}": x for name in KINDS for key, x in compute_outputs(target, name).items()}
save_file({key: x.contiguous() for key, x in outputs.items()}, target / "outputs.safetensors")

api.train("classify_coatformer_n", data=data_sets.write_class_directories(target / "data"), epochs=1, **RUN)
checkpoint = torch.load("run/epoch_1.pth")
for metadata in (checkpoint["meta"], checkpoint["message_hub"]["runtime_info"]):
    for key in ("cfg", "last_ckpt"):  # which hold this computer's paths, and which nothing reads
        metadata.pop(key, None)
(target / "run").mkdir()
torch.save(checkpoint, target / "run" / "epoch_1.pth")
