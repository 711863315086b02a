"""Results of earlier checks for unchanged files, stored in the user's cache directory."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import PIL
from platformdirs import user_cache_path

from .. import __version__
from ..runtime.atomic import write_json

_REVISION = 7  # increment when the content of a cached value changes
_MIN_FILE_AGE_NS = 2 * 10**9  # a newer file could change again within the resolution of its timestamps
_SECONDS_BETWEEN_SAVES = 300  # a job may be pre-empted before its first check ends


class Cache:
    """A JSON value per key for one `root` and `kind`. A value is valid while its `signature` is unchanged."""

    def __init__(self, root: Path, kind: str) -> None:
        key = _hash_text(f"{__version__} {_REVISION} {PIL.__version__} {kind} {root}")
        self.root = root
        self.path = Path(os.environ.get("COATFORMER_CACHE") or user_cache_path("coatformer"), f"{key}.json")
        self.unsaved_since: float | None = None
        try:
            self.entries: dict[str, list[Any]] = json.loads(self.path.read_bytes())
        except (OSError, ValueError):
            self.entries = {}

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *_: object) -> None:
        self._save()

    def get(self, key: object, signature: str | None) -> Any:
        stored_signature, value = self.entries.get(_hash_text(str(key)), ("", None))
        return value if stored_signature == signature else None

    def put(self, key: object, signature: str | None, value: Any) -> None:
        if signature:
            self.entries[_hash_text(str(key))] = [signature, value]
            self.unsaved_since = self.unsaved_since or time.monotonic()
            if time.monotonic() - self.unsaved_since > _SECONDS_BETWEEN_SAVES:
                self._save()

    def _save(self) -> None:
        if self.unsaved_since and not self.path.resolve().is_relative_to(self.root):
            with contextlib.suppress(OSError):  # without a cache, the next check only takes longer
                write_json(self.path, self.entries, indent=None)
        self.unsaved_since = None


def get_stat_signature(path: Path) -> str | None:
    """Return a hash of the file's size and timestamps, or None if the file is missing or too new to cache."""
    try:
        status = path.stat()
    except OSError:
        return None
    if abs(time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns)) < _MIN_FILE_AGE_NS:
        return None
    return _hash_text(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def _hash_text(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=10).hexdigest()
