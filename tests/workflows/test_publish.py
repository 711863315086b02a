"""What `publish` uploads."""

import shutil
from pathlib import Path

from runs import STORED

from coatformer import api
from coatformer.weights.store import open_model


def test_no_hash_of_an_image_is_uploaded_and_the_held_out_split_is_still_found(monkeypatch):
    stored = STORED.parent / "format_2"
    monkeypatch.setattr("coatformer.weights.hub.upload", lambda directory, *_: shutil.copytree(directory, "uploaded"))
    api.publish(stored / "run/epoch_1.pth", "me/model")
    hashes = open_model(stored / "run/epoch_1.pth").spec.split["trained"].split()
    assert len(hashes) == 8 and not [value for value in hashes if value in Path("uploaded/config.json").read_text()]
    result = api.evaluate("uploaded", stored / "data")
    assert sum(row["count"] for row in result.per_class.values()) == 2
