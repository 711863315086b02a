"""Interleaved timing of steps, so that a machine whose speed drifts slows them all alike."""

import math
import sys
import time
from collections.abc import Sequence

import numpy as np
import torch

from ..models.kernels import apply_linear
from .steps import Step

_MIN_ROUND_SECONDS = 0.1  # seconds. A quicker step is repeated, so that it does not run on cold caches alone.


def time_interleaved(steps: Sequence[Step], rounds: int, device: str) -> np.ndarray:
    """(steps, rounds): the seconds that each step took in each round, after one call to warm it up."""
    # One thread's CPU time excludes other processes. Only Linux measures it precisely.
    is_single_threaded = device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if is_single_threaded and sys.platform == "linux" else time.perf_counter

    def measure_seconds(step: Step, repeats: int) -> float:
        start = clock()
        for _ in range(repeats):
            step()
            if device == "cuda":
                torch.cuda.synchronize()
        return (clock() - start) / repeats

    repeats = [math.ceil(_MIN_ROUND_SECONDS / measure_seconds(step, 1)) for step in steps]
    times = np.empty((len(steps), rounds))
    for turn in range(rounds):
        for i in np.roll(range(len(steps)), turn):
            times[i, turn] = measure_seconds(steps[i], repeats[i])
    return times


def create_matmul_steps(device: str, dtype: torch.dtype) -> dict[int, Step]:
    """Steps that multiply square matrices, by their MACs. The fastest sets the machine's rate."""

    def create_step(side: int) -> Step:
        a, b, out = torch.randn(3, side, side, device=device).to(dtype)
        return lambda: torch.mm(a, b, out=out)

    steps = {side**3: create_step(side) for side in ((4096, 8192) if device == "cuda" else (384, 1536))}
    if device == "cpu" and dtype == torch.float32:  # on the folded blocks' kernel, which may be another library's
        x, weight = torch.randn(768, 768), torch.nn.Parameter(torch.randn(768, 768))
        steps[768**3] = torch.no_grad()(lambda: apply_linear(x, weight, x[0]))
    return steps
