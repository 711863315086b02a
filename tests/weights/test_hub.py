"""Hub uploads and downloads. The client reads its settings at import, so the cases run in a subprocess."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hub_server import WRITER


@pytest.mark.slow
def test_hub_cases_pass_against_loopback_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
        }
        environment |= {
            "HF_ENDPOINT": "http://{}:{}".format(*listener.getsockname()),
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": WRITER,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "LOOPBACK_HUB_SOCKET": str(listener.fileno()),
        }
        cases = Path(__file__).with_name("hub_cases.py")
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", cases],
            env=environment,
            pass_fds=[listener.fileno()],
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout[-12000:] + result.stderr[-2000:]
