"""The `coatformer` command and the scripts in `tools/`: arguments and printing only."""

import argparse
import atexit
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from ..errors import MainProcessError, UsageError, translate_import_errors
from ..memory import keep_freed_memory
from . import arguments, commands


def main(argv: Sequence[str] | None = None) -> int:
    return _run_command(arguments.main_parser().parse_args(argv))


def train_script(argv: Sequence[str] | None = None) -> int:
    return _run_command(arguments.add_train(arguments.Parser()).parse_args(argv))


def test_script(argv: Sequence[str] | None = None) -> int:
    return _run_command(arguments.add_test_config(arguments.Parser()).parse_args(argv))


def ablate_script(argv: Sequence[str] | None = None) -> int:
    return _run_command(arguments.add_ablate(arguments.Parser(fromfile_prefix_chars="@")).parse_args(argv))


def _run_command(namespace: argparse.Namespace) -> int:
    options = vars(namespace)
    command = options.pop("command")
    gc.set_threshold(100_000)  # the libraries make millions of objects, and collecting among them slows their import
    atexit.register(gc.freeze)  # and the exit
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for class names that its encoding lacks
    if (local_rank := options.pop("local_rank", None)) is not None:
        os.environ.setdefault("LOCAL_RANK", str(local_rank))
    console = logging.StreamHandler(sys.stderr if options.get("as_json") else sys.stdout)
    package_logger = logging.getLogger("coatformer")
    package_logger.setLevel(logging.INFO if commands.is_main_process() else logging.WARNING)
    package_logger.addHandler(console)
    keep_freed_memory(of_any_size=command is commands.benchmark)
    try:
        with warnings.catch_warnings(), translate_import_errors():
            logging.captureWarnings(True)  # the libraries' warnings go to a run's log, and not to the screen
            return command(**options) or 0
    except (UsageError, OSError) as error:
        return _report_error(error)
    except KeyboardInterrupt:
        print("\nInterrupted. A training run goes on from its last checkpoint with --resume.", file=sys.stderr)
        return 130
    finally:
        logging.captureWarnings(False)
        package_logger.removeHandler(console)


def _report_error(error: Exception) -> int:
    if not isinstance(error, MainProcessError):
        print(f"error: {error}", file=sys.stderr)
    return 2
