"""`self-test`: runs every task, the GPU tests and the benchmarks, and prints a report to paste into an issue."""

import functools
import logging
import math
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..benchmark.measure import run_cases
from ..benchmark.report import format_table
from ..benchmark.steps import TimedModel
from ..data.shapes import draw_shapes
from ..engine.devices import describe_device, get_amp_dtype, use_device
from ..errors import UsageError
from ..runtime.devices import choose_device
from ..runtime.tables import markdown_table
from ..training.run import train

logger = logging.getLogger(__name__)

_TESTS = Path(__file__).parents[2] / "tests"
_PACKAGES = ("coatformer", "torch", "torchvision", "timm", "mmengine", "mmdet", "mmsegmentation")
_SHALLOW_OVERRIDES = {"model.backbone.depths": [1, 1, 1, 1]}  # so that compiling is quick
_COMPILED_TASKS = ("classify", "mask_rcnn")  # one with a fixed input size, and one without
_WORKER_COUNT = min(8, max(1, (os.cpu_count() or 1) // 2))
_FULL_BENCHMARK_BYTES = 64 * 2**30
_ROUND_COUNT = 7
_DATA_DIRECTORIES = {
    "classify": "classes",
    "mask_rcnn": "shapes",
    "cascade_mask_rcnn": "shapes",
    "upernet": "masks",
    "distill": "classes",
}


def run_self_test(device: str | None = None, quick: bool = False) -> tuple[str, bool]:
    """The report, and whether every check passed."""
    device_type = choose_device(device).type
    try:
        amp = bool(get_amp_dtype(device_type))
    except UsageError:
        amp = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        _draw_data_sets(Path(directory))
        checks: dict[str, Callable[[], str]] = {}
        for task, data_name in _DATA_DIRECTORIES.items():
            flags = {"amp": amp, "compile": not quick and task in _COMPILED_TASKS}
            name = " ".join([task, *(f"--{flag}" for flag, is_set in flags.items() if is_set)])
            paths = {"data": Path(directory, data_name), "work_dir": Path(directory, task)}
            checks[name] = functools.partial(_train_task, task, device=device, **paths, **flags)
        tables: list[str] = []
        if quick:
            rows = [_run_check(*check) for check in checks.items()]
        else:
            checks = {"pytest -m cuda": functools.partial(_run_cuda_tests, device_type)} | checks
            rows, tables = _run_in_parallel(checks, device, amp)
    installed = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    system = (
        f"On {describe_device(device_type)}, {platform.platform()}, Python {platform.python_version()}, {installed}."
    )
    passed = not any(row[1].startswith("FAILED") for row in rows)
    return "\n\n".join([f"\n{system}", markdown_table(["check", "result", "seconds"], rows), *tables]), passed


def _run_in_parallel(
    checks: dict[str, Callable[[], str]], device: str | None, amp: bool
) -> tuple[list[list[str]], list[str]]:
    """The rows and the benchmarks' tables. Most of the time goes to compilation, which runs in all processes at once.

    The benchmarks are timed last, one at a time.
    """
    benchmarks, context = _list_benchmarks(choose_device(device)), multiprocessing.get_context("spawn")
    logger.info("Running %d checks and %d benchmarks.", len(checks), len(benchmarks))
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(len(benchmarks), context) as benchmark_pool,
        ProcessPoolExecutor(_WORKER_COUNT, context) as check_pool,
    ):
        tables, lock, ready_events = manager.dict(), manager.Lock(), [manager.Event() for _ in benchmarks]
        with lock:
            futures = []
            for (name, case), ready in zip(benchmarks.items(), ready_events, strict=True):
                run = functools.partial(_run_benchmark, name, case, device, amp, ready, lock, tables)
                futures.append(benchmark_pool.submit(_run_check, name, run))
            rows = list(check_pool.map(_run_check, checks, checks.values()))
            for future, ready in zip(futures, ready_events, strict=True):
                while not (future.done() or ready.wait(1)):
                    pass
        rows += [future.result() for future in futures]
        return rows, [tables[name] for name in benchmarks if name in tables]


def _run_check(name: str, check: Callable[[], str]) -> list[str]:
    logger.info("\nChecking %s.", name)
    start = time.monotonic()
    try:
        result = check()
    except Exception as error:  # any failure belongs in the table
        result = textwrap.shorten(f"FAILED: {type(error).__name__}: {error}", 200).replace("|", "/")
    return [name, result, f"{time.monotonic() - start:.0f}"]


def _train_task(task: str, **flags: Any) -> str:
    overrides = _SHALLOW_OVERRIDES | ({"model.teacher.model_name": "coatformer_n"} if task == "distill" else {})
    run = train(f"{task}_coatformer_n", cfg_options=overrides, weights="none", size=64, epochs=4, **flags)
    return "passed" if run.metrics and all(map(math.isfinite, run.metrics.values())) else f"FAILED: {run.metrics}"


def _run_cuda_tests(device_type: str) -> str:
    if device_type != "cuda":
        return "not run: needs a CUDA GPU"
    if not (_TESTS / "conftest.py").is_file() or not find_spec("pytest") or not find_spec("xdist"):
        return "not run: needs a checkout, with the dev extra"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-n", str(_WORKER_COUNT), str(_TESTS)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout, result.stderr, file=sys.stderr)
    return ("FAILED: " if result.returncode else "") + (result.stdout or result.stderr).strip().splitlines()[-1]


class _BenchmarkCase(NamedTuple):
    shape: tuple[int, ...]
    is_training: bool = False
    uses_triton: bool = False


def _list_benchmarks(device: torch.device) -> dict[str, _BenchmarkCase]:
    """The cases by name. They share the device's memory."""
    if device.type != "cuda":
        return {"inference": _BenchmarkCase((1, 3, 224, 224))}
    has_large_memory = torch.cuda.get_device_properties(device).total_memory >= _FULL_BENCHMARK_BYTES
    sizes = [(256, 128, 224, 224), (2, 2, 800, 1344)] if has_large_memory else [(32, 8, 224, 224)]
    cases = {}
    for batch_size, training_batch_size, height, width in sizes:
        shape = (batch_size, 3, height, width)
        cases[f"inference at {height}×{width}"] = _BenchmarkCase(shape)
        cases[f"Triton inference at {height}×{width}"] = _BenchmarkCase(shape, uses_triton=True)
        cases[f"training at {height}×{width}"] = _BenchmarkCase((training_batch_size, *shape[1:]), is_training=True)
    return cases


def _run_benchmark(
    name: str, case: _BenchmarkCase, device: str | None, amp: bool, ready: Any, lock: Any, tables: Any
) -> str:
    """Sets the event `ready` once the models are compiled, times them under `lock`, and stores `tables[name]`."""

    def wait_for_turn() -> Any:
        ready.set()
        return lock

    os.environ["COATFORMER_TRITON"] = str(int(case.uses_triton))  # each case has its own process
    models = [TimedModel.from_name("coatformer_t"), TimedModel.from_name("convnext_tiny")]
    with use_device(device) as chosen:
        backends = ["eager"] if chosen.type != "cuda" else ["eager", "graph" if case.uses_triton else "compile"]
        runs = [(model, backend) for backend in backends for model in models]
        report = run_cases(runs, [case.shape], case.is_training, amp, chosen.type, _ROUND_COUNT, wait_for_turn)
    tables[name] = f"{name}: {format_table(report)}"
    errors = "; ".join(result.error for result in report.results if result.error)
    return f"FAILED: {errors}" if errors else "passed"


def _draw_data_sets(root: Path) -> None:
    draw_shapes(root / "shapes", 8, 2, 64)
    for i, path in enumerate(sorted((root / "shapes" / "train2017").iterdir())):
        image = Image.open(path)
        gray = np.asarray(image.convert("L"))
        mask = Image.fromarray((gray > gray.mean()).astype(np.uint8))
        for output_image, directory in ((image, f"classes/{i % 2}"), (image, "masks/images"), (mask, "masks/masks")):
            (root / directory).mkdir(parents=True, exist_ok=True)
            output_image.save(root / directory / f"{i}.png")
