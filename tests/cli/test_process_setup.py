"""What a command imports and configures in its process."""

import os
import subprocess
import sys

import data_sets
import pytest
from runs import NARROW, NARROW_FLAGS, STORED

from coatformer import api, memory

pytestmark = pytest.mark.slow


def test_only_commands_configure_allocator(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(memory, "_GLIBC", type("Glibc", (), {"mallopt": staticmethod(lambda *a: calls.append(a))}))
    run = api.train(
        "classify_coatformer_n", data=data_sets.write_class_directories("d"), size=32, epochs=1, cfg_options=NARROW
    )
    api.predict(run.folder, "d/cat", "out")
    api.evaluate(run.folder, "d")
    assert not calls
    assert cli("predict", run.folder, "d/cat", "--out", "out")[0] == 0 and calls


def test_check_imports_no_torch_and_runs_with_ascii_output():
    data_sets.write_class_directories("d", ["猫", "Ünï"])
    code = """
import importlib.util, sys
from coatformer.cli import main
assert main(["check", "d"]) == 0 and importlib.util.find_spec("timm") and "torch" not in sys.modules"""
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert "\\u732b" in result.stdout


def test_late_timm_import_registers_models_and_commands_run_in_c_locale():
    data_sets.write_class_directories("d", ["猫", "Käfer"])
    code = f"""
import sys
from coatformer.cli import main
assert main(["check", "d"]) == 0
import timm
assert timm.is_model("coatformer_t")
from coatformer import api
assert not [name for name in sys.modules if name in ("onnx", "onnxruntime")]
assert main(["predict", {str(STORED / "mask_rcnn")!r}, "d", "--out", "out"]) == 0
sys.exit(main())"""
    flags = ["--data", "d", "--size", "32", "--epochs", "1", "--work-dir", "Müller", *NARROW_FLAGS]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", code, "train", "classify_coatformer_n", *flags]
    result = subprocess.run(command, capture_output=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert api.evaluate("Müller", "d").per_class.keys() == {"猫", "Käfer"}
