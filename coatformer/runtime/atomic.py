"""Writing a file so that a crash or a full disk leaves either the old one or the new one, whole."""

import errno
import itertools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import UsageError

_LEASE_SECONDS = 60.0

_locked_descriptors: set[int] = set()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def name_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` that names no file, as that of a full disk does not."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = str(path)
        raise


def write_files(contents: Mapping[Path, bytes | memoryview]) -> None:
    """Replace the files only after all of them have been written."""
    with ExitStack() as stack:
        for path, content in contents.items():
            with name_write_errors(path), stack.enter_context(write_atomically(path)).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # now, so that the renames follow one another without a delay


def write_without_overwriting(path: Path, content: bytes) -> Path:
    """Write to the first of `NAME`, `NAME_2` and so on that holds no other content, and return that path."""
    candidates = (path if i == 1 else path.with_stem(f"{path.stem}_{i}") for i in itertools.count(1))
    path = next(c for c in candidates if not os.path.lexists(c) or (c.is_file() and c.read_bytes() == content))
    write_files({path: content})
    return path


def require_writable(path: Path) -> None:
    """Raise UsageError if `path` cannot be written, before the work that produces it."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise UsageError(
            f"cannot write {path}: {directory} is {'read-only' if directory.is_dir() else 'not a directory'}"
        )


def write_text(path: Path, text: str) -> None:
    with name_write_errors(path), write_atomically(path) as temporary_path:
        # A file name that is not UTF-8 becomes an escape.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


@contextmanager
def lock_directory(directory: Path, error_message: str) -> Iterator[None]:
    """The operating system releases the lock when the process exits.

    Where a file system has no locks, the holder renews a lease, and a later command waits to see whether it has lapsed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
        _locked_descriptors.add(descriptor)
        stack.callback(_close_descriptor, descriptor)
        try:
            _lock_descriptor(descriptor)
        except (BlockingIOError, PermissionError) as error:
            raise UsageError(error_message) from error
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            stack.enter_context(_hold_lease(directory / ".lease", error_message))
        yield


@contextmanager
def _hold_lease(path: Path, error_message: str) -> Iterator[None]:
    from filelock import SoftFileLease, Timeout  # an install for ONNX files alone lacks it

    try:
        lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS).acquire(1.5 * _LEASE_SECONDS)
    except Timeout as error:
        raise UsageError(error_message) from error
    with lease:
        yield


def _close_descriptor(descriptor: int) -> None:
    if descriptor in _locked_descriptors:
        _locked_descriptors.remove(descriptor)
        os.close(descriptor)


def _close_inherited_descriptors() -> None:
    """A forked data loader's worker would otherwise hold the lock after its parent has released it, or was killed."""
    for descriptor in list(_locked_descriptors):
        _close_descriptor(descriptor)


if sys.platform == "win32":
    import msvcrt

    def _lock_descriptor(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock_descriptor(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    os.register_at_fork(after_in_child=_close_inherited_descriptors)
