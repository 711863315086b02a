"""A run resumes with its stored split if this release reads its directory differently."""

import shutil
from pathlib import Path

import data_sets
import pytest
import torch
from runs import read_json, train_classifier

from coatformer import api


def write_version_2_run():
    """Version 2 did not take `eval` for a split, so it held out images of `train`."""
    data_sets.write_class_directories("d/train")
    train_classifier(epochs=1)
    checkpoint, record = torch.load("run/epoch_1.pth", weights_only=False), read_json("run/data/labels.json")
    checkpoint["meta"]["coatformer"]["split"]["version"] = record["split"]["version"] = 2
    torch.save(checkpoint, "run/epoch_1.pth")
    data_sets.save_json("run/data/labels.json", record)
    data_sets.write_class_directories("d/eval")


@pytest.mark.slow
def test_run_resumes_with_its_annotation_files_while_their_images_are_unchanged():
    write_version_2_run()
    annotations = data_sets.read_all_files("run/data")
    train_classifier(epochs=2, resume=True)
    assert "after iteration 2 of 4" in Path("run/train.log").read_text()
    assert data_sets.read_all_files("run/data") == annotations

    shutil.copy("d/eval/cat/0.png", Path("d", read_json("run/data/val.json")["data_list"][0]["img_path"]))
    with pytest.raises(api.UsageError, match="cannot resume"):
        train_classifier(epochs=3, resume=True)
