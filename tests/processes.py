"""Commands in subprocesses, forked from a server that has done the slow imports once."""

import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

from coatformer.cli import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["coatformer.training.run", "mmdet.models", "mmdet.datasets", "mmseg.models", "mmseg.datasets"]
)


def _run(arguments, working_directory, environment, limits, output):
    os.setsid()
    os.chdir(working_directory)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(None, force=True)
    for limit, value in limits.items():
        resource.setrlimit(limit, (value, value))
    os.dup2(output.fileno(), sys.stderr.fileno())
    sys.exit(main(arguments))


class Command:
    def __init__(self, *arguments, limits=None):
        self._errors, output = _CONTEXT.Pipe(duplex=False)
        environment = dict(os.environ, OMP_NUM_THREADS="1")
        process_arguments = ([str(argument) for argument in arguments], Path.cwd(), environment, limits or {}, output)
        self.process = _CONTEXT.Process(target=_run, args=process_arguments)
        self.process.start()

    def signal_when(self, condition, signal_number):
        """Once `condition()` holds, send `signal_number` to the process group, as a job scheduler does."""
        while not condition():
            assert self.process.is_alive(), self.finish()
            time.sleep(0.0005)
        os.killpg(self.process.pid, signal_number)

    def finish(self):
        """Wait for the process, and return its exit status and standard error."""
        with open(self._errors.fileno(), closefd=False) as errors:
            printed = errors.read()
        self.process.join()
        return self.process.exitcode, printed
