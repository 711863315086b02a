"""Files that name what an earlier release had, and this one has not."""

import argparse
import shutil
from pathlib import Path

import data_sets
import pytest
import timm
import torch
from data_sets import save_json
from runs import STORED, read_json

from coatformer import api
from coatformer.engine.recipes import load_recipe
from coatformer.errors import UsageError
from coatformer.weights.card import create_model_card
from coatformer.weights.checkpoints import read_checkpoint
from coatformer.weights.store import open_model

OLD_TAGS = [
    "coatformer_n.distill_dinov2s_photos20k_research",
    "coatformer_n.graft_atto_in47k_research",
    "coatformer_n.graft_atto_in79k_research",
    "coatformer_n.graft_atto_in79k_v2_research",
    "coatformer_n.graft_atto_in79k_v3_research",
    "coatformer_n.graft_atto_in79k_v4_research",
    "coatformer_t.graft_pico_in47k_research",
    "coatformer_t.graft_pico_in79k_research",
    "coatformer_t.graft_pico_in79k_v2_research",
    *(f"coatformer_{size}.grown_{run}_research" for size in "sbl" for run in ("t", "pico_in79k", "pico_in79k_v2")),
]


@pytest.fixture
def without_old_tags(monkeypatch):
    registered = [name for name in timm.list_pretrained() if name not in OLD_TAGS]
    monkeypatch.setattr(timm, "list_pretrained", lambda: registered)


@pytest.mark.parametrize("tag", OLD_TAGS)
def test_model_keeps_the_terms_of_a_removed_tag(without_old_tags, tag):
    shutil.copytree(STORED / "classify", "model")
    origin = {"images": 8, "start": tag, "sources": [tag]}
    save_json("model/config.json", read_json("model/config.json") | {"origin": origin})
    card = create_model_card(open_model("model").spec, {})
    assert "license_name: research-only" in card and "ImageNet" in card
    with pytest.raises(UsageError, match="no longer includes"):
        open_model(tag)


def test_saved_config_loses_its_old_names(without_old_tags):
    Path("config.py").write_text(
        f"model = dict(backbone=dict(model_name={OLD_TAGS[1]!r}))\n"
        "optim_wrapper = dict(optimizer=dict(type='Float32Muon'))\n"
        "schedule_is_fitted = True\n"
    )
    assert load_recipe("config.py").to_dict() == dict(
        model=dict(backbone=dict(model_name="coatformer_n")),
        optim_wrapper=dict(optimizer=dict(type="BatchedMuon")),
        resolved=dict(iterations=None),
    )


@pytest.mark.parametrize(("version", "expected"), [(1, 0), (2, 1)])
def test_only_format_1_gets_zero_bounds(version, expected):
    state_dict = open_model(STORED.parent / f"format_{version}" / "upernet").state_dict
    bounds = [value for key, value in state_dict.items() if key.endswith("esa.bound")]
    assert len(bounds) == 4 and all((bound == expected).all() for bound in bounds)


def test_reading_a_checkpoint_keeps_the_callers_safe_globals():
    torch.save({"args": argparse.Namespace(lr=1)}, "args.pth")
    with torch.serialization.safe_globals([argparse.Namespace]):
        read_checkpoint(Path("args.pth"))
        assert torch.load("args.pth")["args"].lr == 1
    read_checkpoint(Path("args.pth"))
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


@pytest.mark.slow
def test_run_of_an_earlier_recipe_resumes_without_frozen_stages():
    config = load_recipe("upernet_coatformer_n")
    del config.model.backbone["frozen_stages"], config.optim_wrapper.paramwise_cfg["head_lr_mult"]
    config.dump("earlier.py")
    options = dict(data=data_sets.write_mask_directories("d"), size=32, batch_size=2, work_dir="run")
    api.train("earlier.py", epochs=1, **options)
    for epochs in (2, 3):  # the second checkpoint is of this release
        api.train("upernet_coatformer_n", epochs=epochs, resume=True, **options)
    previous, last = (torch.load(f"run/epoch_{epoch}.pth") for epoch in (2, 3))
    key = "backbone.net.stem.first.conv.weight"
    assert not torch.equal(previous["state_dict"][key], last["state_dict"][key])
    assert "head_lr_mult" not in last["meta"]["cfg"]
