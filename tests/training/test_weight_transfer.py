"""Initial weights from another run: which layers are loaded, and which are reinitialized."""

from pathlib import Path

import data_sets
import pytest
import torch
from runs import FEW_BOXES, NARROW, SHALLOW, STORED, create_plan, write_derived_config
from safetensors.torch import load_file

from coatformer import api

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("source", "target", "log_message"),
    [
        ("classify", "classify", "Starting anew: head.fc."),
        ("upernet", "upernet", "Starting anew: decode_head.conv_seg."),
        ("mask_rcnn", "mask_rcnn", "Starting anew: roi_head.bbox_head.fc_cls, roi_head.mask_head.conv_logits."),
        ("mask_rcnn", "upernet", "the backbone alone"),
        ("classify", "mask_rcnn", "the backbone alone"),
        ("upernet", "classify", "Starting anew: norm, head.fc."),
    ],
)
def test_only_mismatched_layers_are_reinitialized(get_run, caplog, source, target, log_message):
    caplog.set_level("INFO", "coatformer")
    data = {
        "classify": data_sets.write_class_directories,
        "upernet": lambda root: data_sets.write_mask_directories(root, (0, 1)),
    }
    data = data.get(target, lambda root: data_sets.draw_shapes(Path(root), 4, 2, 64, seed=1) or root)("d")
    options = NARROW | {"optim_wrapper.optimizer.lr": 0.0} | (FEW_BOXES if target == "mask_rcnn" else {})
    api.train(
        f"{target}_coatformer_n",
        data=data,
        weights=get_run(source).folder,
        epochs=1,
        size=64,
        work_dir="run",
        cfg_options=options,
    )
    assert log_message in caplog.text
    old, new = (load_file(Path(directory, "model/model.safetensors")) for directory in (get_run(source).folder, "run"))
    old, new = ({key.removeprefix("backbone.net."): value for key, value in state.items()} for state in (old, new))
    loaded_keys = [
        key for key in old.keys() & new.keys() if key.endswith("weight") and key.rpartition(".")[0] not in log_message
    ]
    assert len(loaded_keys) > 50
    assert all(torch.equal(old[key], new[key]) for key in loaded_keys)


def test_weights_transfer_between_class_token_and_other_heads():
    options = dict(data=data_sets.write_class_directories("d"), size=32, epochs=1)
    token = {"model.backbone.global_pool": "token"}
    api.train("classify_coatformer_n", **options, work_dir="1", cfg_options=SHALLOW)
    api.train("classify_coatformer_n", **options, work_dir="2", weights="1", cfg_options=SHALLOW | token)
    assert "Starting anew: head.global_pool" in Path("2/train.log").read_text()
    options["data"] = data_sets.write_mask_directories("m")
    assert api.train("upernet_coatformer_n", **options, weights="2", cfg_options=SHALLOW).metrics
    with pytest.raises(api.UsageError, match="is for classifiers"):
        api.train("upernet_coatformer_n", **options, work_dir="3", cfg_options=SHALLOW | token)


@pytest.mark.parametrize(
    "model_overrides",
    [
        "pretrained='open-mmlab://resnet50_v1c'",
        "backbone=dict(init_cfg=dict(type='Pretrained', checkpoint='gone.pth'))",
    ],
)
def test_weights_flag_overrides_weights_in_config(model_overrides):
    config, data = (
        write_derived_config("upernet_coatformer_n", f"model = dict({model_overrides})"),
        data_sets.write_mask_directories("d"),
    )
    for weights, uri in (("none", None), (STORED / "backbone", str(STORED / "backbone"))):
        cfg = create_plan(config, data=data, weights=weights).task.cfg
        assert (cfg.load_from, cfg.model.get("pretrained"), cfg.model.backbone.get("init_cfg")) == (uri, None, None)
    with pytest.raises(api.UsageError, match=r"missing\.pth is not"):
        create_plan(config, data=data, weights="missing.pth")
