"""Directory locks on a file system without `flock`."""

import errno
import socket
from pathlib import Path

import pytest

from coatformer import api
from coatformer.runtime import atomic


def test_lease_blocks_while_renewed_and_expires_afterwards(monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_not_implemented)
    monkeypatch.setattr(atomic, "_LEASE_SECONDS", 1.0)
    with monkeypatch.context() as other_node:
        other_node.setattr(socket, "gethostname", lambda: "other-node")
        with atomic.lock_directory(Path("run"), ""):
            stale_lease = Path("run/.lease").read_bytes()
            with pytest.raises(api.UsageError, match="in use"), atomic.lock_directory(Path("run"), "in use"):
                pass
    Path("run/.lease").write_bytes(stale_lease)
    with atomic.lock_directory(Path("run"), "in use"):
        assert Path("run/.lease").read_bytes() != stale_lease
