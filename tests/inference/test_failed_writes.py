"""A write that fails, as on a full disk, leaves the earlier results unchanged."""

import errno
from pathlib import Path

import data_sets
from PIL import Image
from runs import STORED


def test_failed_second_prediction_keeps_the_first_results(cli, monkeypatch):
    def save_partially(_image, path, *_, **__):
        Path(path).write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    data_sets.write_noise_image("photos/1.jpg")
    command = ["predict", STORED / "classify", "photos", "--out", "results"]
    assert cli(*command)[0] == 0
    expected = data_sets.read_all_files("results")
    monkeypatch.setattr(Image.Image, "save", save_partially)
    status, _, error = cli(*command)
    assert status == 2 and "No space left" in error and "1.jpg" in error
    assert Path("results/pictures/1.jpg.jpg") in expected and data_sets.read_all_files("results") == expected
