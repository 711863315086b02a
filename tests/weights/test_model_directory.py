"""A model directory changes whole or not at all."""

import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from data_sets import read_all_files
from runs import STORED

from coatformer.weights.store import open_model, save_model_directory


def test_failed_write_changes_no_file_and_names_the_path():
    shutil.copytree(STORED / "classify", "model")
    stored, before = open_model("model"), read_all_files("model")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # below the size of the weights
    try:
        with pytest.raises(OSError, match=r"model\.safetensors"):
            save_model_directory(
                Path("model"), replace(stored.spec, thresholds=[0.1, 0.9]), stored.state_dict, {"top1": 1}
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert read_all_files("model") == before
