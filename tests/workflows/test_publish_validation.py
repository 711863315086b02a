"""`publish` checks a model before it uploads."""

import shutil

import data_sets
import pytest
from runs import STORED, read_json

from coatformer import api


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn"])
def test_weights_that_mismatch_config_are_not_published(kind, monkeypatch):
    monkeypatch.setattr("coatformer.weights.hub.upload", lambda *_: "uploaded")
    shutil.copytree(STORED / kind, "model")
    assert api.publish("model", "owner/name") == "uploaded"
    config = read_json("model/config.json")
    config["model_args"]["width"] = 8
    data_sets.save_json("model/config.json", config)
    with pytest.raises(api.UsageError, match="do not fit"):
        api.publish("model", "owner/name")
