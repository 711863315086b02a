"""Checkpoint files that are damaged, or whose pickle would run code."""

import os
import pickle
from pathlib import Path

import pytest
import torch
from mmengine.logging import HistoryBuffer

from coatformer.errors import UsageError
from coatformer.weights.store import open_model


class CallOnUnpickle:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


@pytest.mark.parametrize(
    "payload", [CallOnUnpickle(os.mkdir, "ran"), CallOnUnpickle(getattr, HistoryBuffer, "__init__")]
)
def test_checkpoint_executes_no_code(payload):
    torch.save({"state_dict": {}, "meta": payload}, "untrusted.pth")
    with pytest.raises(UsageError, match=r"untrusted\.pth"):
        open_model("untrusted.pth")
    with pytest.raises((pickle.UnpicklingError, ValueError)):
        torch.load("untrusted.pth")
    assert not Path("ran").exists()


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04 cut short"])
@pytest.mark.parametrize("name", ["broken.pth", "broken.safetensors"])
def test_corrupt_checkpoint_error_names_file(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=name):
        open_model(name)
