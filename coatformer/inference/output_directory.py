"""The `--out` directory of `predict` and `explain`, in which no file is ever destroyed.

A file that an earlier command wrote is replaced once its successor is complete, and is kept as `NAME.~N~` if the two
differ. Any other file at an output's path is an error.
"""

import filecmp
import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from ..data.listing import OUTPUT_RECORD
from ..errors import UsageError, format_list, pluralize
from ..runtime.atomic import lock_directory, name_write_errors, require_writable, write_atomically, write_json
from .inputs import InputPaths, assign_output_names, find_input_files

logger = logging.getLogger(__name__)


class OutputDirectory:
    """`input_names` maps each input file to the name from which its outputs' paths are derived."""

    def __init__(self, inputs: InputPaths, path: str | Path) -> None:
        self.path = Path(path)
        require_writable(self.path / OUTPUT_RECORD)
        self.input_names = assign_output_names(find_input_files(inputs))
        self._written_names: set[str] = set()
        self._backup_count = 0

    @contextmanager
    def reserve_outputs(self, names: list[str]) -> Iterator[None]:
        """Lock the directory while the outputs `names` are written. A name that ends in / is a directory of files.

        An earlier output among `names` that the block does not write again becomes a backup, since it is stale.
        """
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise UsageError(f"two inputs would both be written to {format_list(duplicates)}. Predict them separately.")
        with lock_directory(self.path, f"another command is writing to {self.path}. Pass another --out."):
            recorded_names, existing_names = self._read_record(), list(self._find_existing(names))
            input_paths = {os.path.realpath(path) for path in self.input_names}
            if conflicts := [
                self.path / name
                for name in existing_names
                if name not in recorded_names or os.path.realpath(self.path / name) in input_paths
            ]:
                raise UsageError(
                    f"the results would overwrite {format_list(conflicts)}, which is yours. Pass another --out."
                )
            self._write_record(recorded_names | {name for name in names if not name.endswith("/")})
            try:
                yield
                for name in set(existing_names) - self._written_names:
                    self._back_up_file(self.path / name)
            finally:
                self._write_record(recorded_names | self._written_names)
        if self._backup_count:
            logger.info("Kept %s in %s as NAME.~N~.", pluralize(self._backup_count, "earlier result"), self.path)

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes the output `name` if the block raises no exception."""
        path = self.path / name
        with write_atomically(path) as temporary_path:
            yield temporary_path
            if path.exists() and not filecmp.cmp(path, temporary_path, shallow=False):
                self._back_up_file(path)
        self._written_names.add(name)

    def save_image(self, name: str, image: Image.Image, **save_kwargs: Any) -> Path:
        path = self.path / name
        with name_write_errors(path), self.write_file(name) as temporary_path:
            image.save(temporary_path, Image.registered_extensions()[path.suffix], **save_kwargs)
        return path

    def _back_up_file(self, path: Path) -> None:
        candidates = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
        backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        path.rename(backup_path)
        self._written_names.add(backup_path.relative_to(self.path).as_posix())
        self._backup_count += 1

    def _find_existing(self, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            paths = sorted((self.path / name).glob("*[!~]")) if name.endswith("/") else [self.path / name]
            yield from (path.relative_to(self.path).as_posix() for path in paths if os.path.lexists(path))

    def _read_record(self) -> set[str]:
        """The record lists the files that commands wrote here. Dataset readers skip those files."""
        path = self.path / OUTPUT_RECORD
        try:
            return set(map(os.fspath, json.loads(path.read_bytes()))) if path.exists() else set()
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path} is damaged. Pass another --out.") from error

    def _write_record(self, names: set[str]) -> None:
        write_json(self.path / OUTPUT_RECORD, sorted(names), indent=None)
