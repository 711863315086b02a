"""timm's own tests/test_models.py, on our models. `make test` fetches it from timm's source distribution."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm

SUITE = Path(sys.prefix, "timm-source", f"timm-{timm.__version__}", "tests", "test_models.py")

# The suite finds its models with `list_models`, for some tests only in the families that it knows.
CONFTEST = """
import timm, coatformer
list_all_models = timm.list_models
def list_our_models(*args, module="", **kwargs):
    return [name for name in list_all_models(*args, **kwargs) if name.split(".")[0] in ("coatformer_n", "coatformer_t")]
timm.list_models = list_our_models
"""


@pytest.mark.slow
@pytest.mark.skipif(not SUITE.exists(), reason="needs timm's source distribution, which `make test` fetches")
def test_timms_suite_passes_on_n_and_t(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_models.py").write_bytes(SUITE.read_bytes())
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "-k", "coatformer_", "--disable-warnings", "test_models.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
    for name in ("coatformer_n", "coatformer_t"):
        assert len(re.findall(rf"^PASSED .*{name}", result.stdout, re.MULTILINE)) >= 11
