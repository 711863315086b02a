"""Initializing the process group, running a function on the main process only, and deferring signals."""

import itertools
import multiprocessing.context
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import broadcast_object_list, init_dist, is_distributed, is_main_process
from torch import distributed

from ..errors import MainProcessError, UsageError

T = TypeVar("T")

# Each launcher's program, and a variable that it sets.
_LAUNCHERS = {
    "pytorch": ("torchrun", "RANK"),
    "slurm": ("srun", "SLURM_PROCID"),
    "mpi": ("mpirun", "OMPI_COMM_WORLD_RANK"),
}


_MESSAGE_IDS = itertools.count()


class _Worker(multiprocessing.context.SpawnProcess):
    """A new process unpickles this class first, and so imports `coatformer.openmmlab` before mmdet's data set."""


class SpawnContext(multiprocessing.context.SpawnContext):
    Process = _Worker


def init_distributed(cfg: Config, launcher: str | None) -> None:
    """Join the other processes, if `torchrun` or the named launcher started any."""
    if launcher in (None, "none"):
        launcher = "pytorch" if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ else "none"
    if launcher in _LAUNCHERS and _LAUNCHERS[launcher][1] not in os.environ:
        raise UsageError(f"--launcher {launcher} needs the command to be started by {_LAUNCHERS[launcher][0]}")
    cfg.launcher = launcher
    if launcher == "none" or is_distributed():
        return
    dist_kwargs = cfg.get("env_cfg", {}).get("dist_cfg", {})
    if launcher == "pytorch" and get_device() != "cuda":  # which mmengine would fail at
        distributed.init_process_group("gloo", timeout=timedelta(seconds=dist_kwargs.get("timeout", 1800)))
    else:
        init_dist(launcher, **dist_kwargs)


def run_on_main_process(
    function: Callable[[], T], convert_for_broadcast: Callable[[T], Any] = lambda result: result
) -> T:
    """Call `function` in the main process while the others wait. All return its result or raise its error."""
    if not is_distributed():
        return function()
    if not is_main_process():
        if isinstance(result := _broadcast_from_main(None), Exception):
            raise result
        return result
    try:
        result = function()
    except (UsageError, OSError) as error:
        _broadcast_from_main(MainProcessError(str(error)))
        raise
    _broadcast_from_main(convert_for_broadcast(result))
    return result


@contextmanager
def defer_termination() -> Iterator[None]:
    """Deliver a SIGINT or SIGTERM only after the block. Python handles signals in the main thread alone."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in numbers
        if signal.getsignal(number) is not None  # None is a handler that Python did not install, and cannot restore
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received_number in received[:1]:
            signal.raise_signal(received_number)


def _broadcast_from_main(value: Any) -> Any:
    """The others wait in the store: NCCL gives up after ten minutes, and the first check of large data takes longer."""
    store, key, message = distributed.distributed_c10d._get_default_store(), f"coatformer/{next(_MESSAGE_IDS)}", [value]
    if is_main_process():
        store.set(key, "done")
    store.wait([key], timedelta(days=7))
    broadcast_object_list(message)
    return message[0]
