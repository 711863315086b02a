"""Behavior on other platforms, simulated on Linux: spawned workers and an MPS device."""

import json
import multiprocessing
from pathlib import Path

import data_sets
import mmengine.device.utils
import pytest
from runs import FEW_BOXES, SHALLOW

from coatformer import api
from coatformer.engine.devices import has_cpu_bfloat16


@pytest.mark.slow
def test_detector_trains_with_spawned_workers():
    data_sets.draw_shapes(Path("data/coco"), 2, 1, 64)
    for path in Path("data/coco/annotations").iterdir():
        content = json.loads(path.read_bytes())
        for category, name in zip(content["categories"], ("person", "bicycle", "car"), strict=True):
            category["name"] = name
        data_sets.save_json(path, content)
    options = SHALLOW | FEW_BOXES | {"env_cfg.mp_cfg.mp_start_method": "spawn", "train_dataloader.num_workers": 1}
    before = multiprocessing.get_start_method(allow_none=True)
    try:
        assert "segm_mAP" in api.train("mask_rcnn_coatformer_n", size=64, epochs=1, cfg_options=options).metrics
        assert multiprocessing.get_start_method() == "spawn"
    finally:
        multiprocessing.set_start_method(before, force=True)


@pytest.mark.slow
def test_run_uses_requested_device_when_mmengine_defaults_to_mps(monkeypatch, caplog):
    caplog.set_level("INFO", "coatformer")
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", "mps")
    run = api.train(
        "upernet_coatformer_n", data=data_sets.write_mask_directories("d"), size=32, epochs=1, cfg_options=SHALLOW
    )
    precision = "bfloat16" if has_cpu_bfloat16() else "float32"
    assert f"Training on the CPU in {precision}" in caplog.text and api.evaluate(run.folder, "d").metrics == run.metrics
    with pytest.raises(api.UsageError, match="cannot use the device cuda:99"):
        api.evaluate(run.folder, "d", device="cuda:99")
