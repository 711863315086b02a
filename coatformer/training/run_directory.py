"""A run's directory: its files, and whether a command may write to it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..engine.runner import LOG, SAVED_CONFIG, list_checkpoints
from ..errors import UsageError
from ..evaluation.evaluate import METRICS
from ..evaluation.report import REPORT

MODEL, ANNOTATIONS = "model", "data"
DATASET_RECORD = "labels.json"
UNFINISHED = ".unfinished"
"""An empty file that exists while the results in a run's directory are not the final ones."""


@dataclass
class Run:
    """The result of `train`."""

    folder: Path
    metrics: dict[str, float]


def is_finished(work_dir: Path) -> bool:
    return (work_dir / METRICS).exists() and not (work_dir / UNFINISHED).exists()


def validate_outside_data_root(work_dir: Path, data: Path | str | None) -> None:
    if data and work_dir.resolve().is_relative_to(Path(data).resolve()):
        raise UsageError(
            f"the work dir {work_dir} is inside the data directory, which is never written to. Pass --work-dir."
        )


def validate_work_dir(work_dir: Path, resume: bool) -> None:
    """Raise UsageError if this run would overwrite any file, except those of the run that it resumes."""
    if work_dir.exists() and not work_dir.is_dir():
        raise UsageError(f"the work dir {work_dir} is a file")
    has_results = any((work_dir / name).exists() for name in (METRICS, REPORT, MODEL))
    if not resume and (has_results or any(work_dir.glob("*.pth"))):
        raise UsageError(f"{work_dir} already holds a run. Pass --resume to go on with it, or another --work-dir.")
    if has_results and not (list_checkpoints(work_dir) or (work_dir / UNFINISHED).exists()):
        raise UsageError(
            f"{work_dir} holds a run's results but no checkpoint to --resume from. Pass another --work-dir."
        )
    if not (work_dir / LOG).exists() and not list_checkpoints(work_dir):
        for name in (SAVED_CONFIG, ANNOTATIONS):
            if (work_dir / name).exists():
                raise UsageError(f"a run would overwrite {work_dir / name}. Pass another --work-dir.")


@contextmanager
def log_to_file(work_dir: Path) -> Iterator[None]:
    """Copy our messages, and the libraries' warnings, into the run's log."""
    with ExitStack() as stack:
        handler = logging.FileHandler(work_dir / LOG, encoding="utf-8", errors="backslashreplace")
        stack.callback(handler.close)
        package_logger = logging.getLogger("coatformer")
        stack.callback(package_logger.setLevel, package_logger.level)
        package_logger.setLevel(logging.INFO)
        for logger in (package_logger, logging.getLogger("py.warnings")):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield
