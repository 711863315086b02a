"""`benchmark`: any timm models side by side, interleaved in one run."""

import logging
import platform
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from torch import Tensor

from ..engine.devices import get_amp_dtype
from ..engine.matmul import use_fast_matmul
from ..errors import UsageError, format_list
from ..memory import peak_growth
from ..runtime.devices import choose_device
from .steps import Step, TimedModel, capture_cuda_graph, count_macs, create_onnx_step, create_torch_step
from .timing import create_matmul_steps, time_interleaved

logger = logging.getLogger(__name__)

BACKENDS = ("eager", "compile", "graph", "onnx")
_SIDES, _MAX_PIXEL_COUNT = range(32, 8193), 2**27


@dataclass
class Result:
    """One model on one backend and input. What could not be measured is None."""

    model: str
    backend: str
    size: tuple[int, int]
    batch_size: int
    latency_ms: float | None = None
    """The median time of a batch."""
    spread: float | None = None
    """The distance between the rounds' quartiles, as a fraction of the median."""
    images_per_second: float | None = None
    relative_time: float | None = None
    """The median, over the rounds, of this time ÷ the first model's on the same backend."""
    peak_memory_mb: float | None = None
    """What a step needs on top of the weights, the optimizer's state and the input."""
    gmacs: float | None = None
    """For each image. A training step counts as three forward passes."""
    matmul_share: float | None = None
    matmul_gmacs_per_second: float | None = None
    error: str | None = None


@dataclass
class Benchmark:
    setup: dict[str, object]
    results: list[Result] = field(default_factory=list)


def benchmark(
    models: Sequence[str | Path | TimedModel],
    sizes: Sequence[int | tuple[int, int]] = (224,),
    batch_sizes: Sequence[int] = (1,),
    backends: Sequence[str] = ("eager",),
    train: bool = False,
    amp: bool = False,
    device: str | None = None,
    rounds: int = 10,
    same_kernels: bool = False,
) -> Benchmark:
    """Time every model on every backend, at every size (a side, or height and width) and batch size."""
    device = choose_device(device).type
    shapes = [(batch, 3, *((size, size) if isinstance(size, int) else size)) for size in sizes for batch in batch_sizes]
    timed = [model if isinstance(model, TimedModel) else TimedModel.from_name(str(model)) for model in models]
    if same_kernels:
        timed = [replace(model, same_kernels=True) for model in timed]
    cases = [(model, backend) for backend in backends for model in timed if model.architecture]
    cases += [(model, "onnx") for model in timed if not model.architecture]
    _validate_arguments(shapes, [backend for _, backend in cases], train, amp, device, rounds)
    return run_cases(cases, shapes, train, amp, device, rounds)


def run_cases(
    cases: list[tuple[TimedModel, str]],
    shapes: Sequence[tuple[int, ...]],
    train: bool,
    amp: bool,
    device: str,
    rounds: int,
    timing_context: Callable[[], AbstractContextManager] = nullcontext,
) -> Benchmark:
    """Time each (model, backend) at each input shape. `timing_context` encloses the timing, but not the compilation."""
    same_kernels = any(model.same_kernels for model, _ in cases)
    products = use_fast_matmul() if train and same_kernels else nullcontext()
    report = Benchmark(_describe_setup(device, train, amp, rounds) | {"same_kernels": same_kernels})
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False), products:
        for shape in shapes:
            logger.info("Preparing batches of %d at %d×%d.", shape[0], *shape[2:])
            x = torch.randn(shape, device=device)
            results, running = _prepare_cases(cases, x, train, amp)
            with timing_context():
                _time_steps(results, running, x, amp, rounds)
            report.results += results
    return report


def _validate_arguments(
    shapes: Iterable[tuple[int, ...]], backends: list[str], train: bool, amp: bool, device: str, rounds: int
) -> None:
    if unknown := sorted(set(backends) - set(BACKENDS)):
        raise UsageError(f"--backend takes {format_list(BACKENDS)}, not {format_list(unknown)}")
    if "onnx" in backends and (train or amp):
        raise UsageError("ONNX Runtime is timed for inference in the graph's own precision, without --train or --amp")
    if "graph" in backends and (train or device != "cuda"):
        raise UsageError("--backend graph replays inference as a CUDA graph, so it needs a CUDA GPU and no --train")
    if device not in ("cpu", "cuda"):
        raise UsageError(f"the benchmark runs on cpu or cuda, not on {device}")
    if amp:
        get_amp_dtype(device)
    if rounds < 1:
        raise UsageError(f"--rounds must be 1 or more, not {rounds}")
    for batch, _, height, width in shapes:
        if height not in _SIDES or width not in _SIDES:
            raise UsageError(f"--size takes sides from {_SIDES[0]} to {_SIDES[-1]}, not {height}x{width}")
        if train and batch == 1 and max(height, width) <= 32:
            raise UsageError("at 32x32, BatchNorm needs a --batch-size of 2 or more to train")
        if not 0 < batch * height * width <= _MAX_PIXEL_COUNT:
            raise UsageError(
                f"at {height}x{width}, --batch-size must be from 1 to {_MAX_PIXEL_COUNT // height // width}"
            )


def _prepare_cases(
    cases: list[tuple[TimedModel, str]], x: Tensor, train: bool, amp: bool
) -> tuple[list[Result], list[tuple[Result, Step]]]:
    """A result for each case, and the steps of those that ran."""
    results = [Result(model.name, backend, (x.shape[2], x.shape[3]), len(x)) for model, backend in cases]
    running: list[tuple[Result, Step]] = []
    torch.compiler.reset()
    for (model, _), result in zip(cases, results, strict=True):
        try:
            # Past its limit, torch.compile would run further models of one class uncompiled.
            with torch._dynamo.config.patch(recompile_limit=8 * len(cases)):
                running.append((result, _prepare_step(model, result, x, train, amp)))
        except Exception as error:  # any timm model can fail in any way, and the others still get their rows
            result.error = textwrap.shorten(str(error), 300) or type(error).__name__

    return results, running


def _time_steps(results: list[Result], running: list[tuple[Result, Step]], x: Tensor, amp: bool, rounds: int) -> None:
    logger.info("Timing them.")
    device = x.device.type
    matmuls = create_matmul_steps(device, getattr(torch, get_amp_dtype(device)) if amp else torch.float32)
    times = time_interleaved([*(step for _, step in running), *matmuls.values()], rounds, device)
    rate = max(macs / float(np.median(row)) for macs, row in zip(matmuls, times[len(running) :], strict=True)) / 1e9
    first_results = {result.backend: result for result in reversed(results)}
    references = {r.backend: row for (r, _), row in zip(running, times, strict=False) if r is first_results[r.backend]}
    for (result, _), row in zip(running, times, strict=False):
        low, median, high = np.percentile(row, (25, 50, 75)).tolist()
        result.latency_ms, result.spread, result.images_per_second = (
            1e3 * median,
            (high - low) / median,
            len(x) / median,
        )
        if result.backend in references:
            result.relative_time = float(np.median(row / references[result.backend]))
        result.matmul_gmacs_per_second = rate
        result.matmul_share = result.gmacs and result.gmacs * result.images_per_second / rate


def _prepare_step(model: TimedModel, result: Result, x: Tensor, train: bool, amp: bool) -> Step:
    """The step, once it has run. Its MACs and memory go into `result`."""
    if model.architecture is None:
        step = create_onnx_step(Path(model.name), x)
    else:
        network = model.build_network(x, train)
        result.gmacs = count_macs(network, x) * (3 if train else 1) / 1e9
        onnx = result.backend == "onnx"
        step = create_onnx_step(network, x) if onnx else create_torch_step(network, x, result.backend == "compile", amp)
        step = capture_cuda_graph(step) if result.backend == "graph" else step

    if result.backend == "onnx":  # which keeps what its first run allocates, and does not tell how much on a GPU
        peak = peak_growth(step) if x.is_cpu else None
    else:
        step()
        peak = peak_growth(step) if x.is_cpu else _measure_cuda_peak_growth(step)
        if result.backend == "graph" or (x.is_cuda and train and result.backend == "compile"):
            peak = None  # CUDA graphs reuse a private pool, which the allocator's statistics do not follow
    result.peak_memory_mb = None if peak is None else peak / 1e6
    if peak is None:
        step()
    return step


def _measure_cuda_peak_growth(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _describe_setup(device: str, train: bool, amp: bool, rounds: int) -> dict[str, object]:
    cpu = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else []
    processor = f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "step": "training" if train else "inference",
        "precision": {"bfloat16": "bf16", "float16": "fp16"}[get_amp_dtype(device)] if amp else "fp32",
        "device": torch.cuda.get_device_name() if device == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "rounds": rounds,
        "versions": {package.__name__: package.__version__ for package in (torch, timm, onnxruntime)},
    }
