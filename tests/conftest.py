import gc
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import data_sets
import pytest
import torch
from hypothesis import settings
from runs import NARROW

import coatformer.openmmlab  # noqa: F401 (before any test imports mmdet or mmseg)
from coatformer import api
from coatformer.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

os.environ["COATFORMER_TRITON"] = "0"  # the same code path on every GPU. The tests of the kernels enable them.

gc.set_threshold(
    100_000
)  # with this many libraries loaded, garbage collection takes a significant fraction of the time

SHARED = Path(__file__).parents[2] / "shared" / "data"
if sys.platform != "linux":  # these need signals, resource limits, flock or /proc
    collect_ignore_glob = [
        "*test_directory_lock.py",
        "*test_fault_tolerance.py",
        "*test_file_size_limits.py",
        "*test_memory_use.py",
        "*test_model_directory.py",
        "*test_process_setup.py",
        "*test_torchrun.py",
    ]
if torch.cuda.is_available():
    torch.cuda.init()  # before a test hides it


def pytest_collection_finish():
    gc.freeze()  # mmengine collects whenever it builds a data set


def remove_trace_handlers():
    """pytest adds handlers for each phase of a test. With any, torch.export formats traces that nothing reads."""
    logging.getLogger("torch.__trace").handlers.clear()


def pytest_runtest_call():
    remove_trace_handlers()


def pytest_runtest_setup(item):
    remove_trace_handlers()
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that is not marked `cuda` compares with results from a CPU, so it and its fixtures see no GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("cuda"):
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


@pytest.fixture(autouse=True)
def _seed_and_isolate_test(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COATFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the public data sets in ../shared/data, which are not part of the repository")
    return SHARED


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return its exit status, standard output and standard error."""

    def run(*arguments, entry=main):
        capsys.readouterr()
        try:
            status = entry([str(argument) for argument in arguments])
        except SystemExit as exit_request:
            status = exit_request.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def get_run(tmp_path_factory):
    """A function that returns the finished run of a model kind, trained on first use. Tests must not modify it."""
    runs_by_kind = {}

    def run(kind):
        if kind not in runs_by_kind:
            root = tmp_path_factory.mktemp(kind)
            if kind == "classify":
                data = data_sets.write_class_directories(
                    root / "d", [name.replace("/", "") for name in data_sets.NAMES], 9
                )
                options = dict(size=32, epochs=8, batch_size=7)  # 21 training images
            elif kind == "upernet":
                data = data_sets.write_mask_directories(root / "d", (9, 4, 200, 11), 10)
                options = dict(size=48, epochs=8, ignore_index=11)
            else:
                data, options = data_sets.write_shapes(root / "d", 8, 4), dict(size=64, epochs=8)
            before = data_sets.read_all_files(data)
            result = api.train(f"{kind}_coatformer_n", data=data, work_dir=root / "run", cfg_options=NARROW, **options)
            assert data_sets.read_all_files(data) == before
            runs_by_kind[kind] = SimpleNamespace(data=data, folder=result.folder, metrics=result.metrics)
        return runs_by_kind[kind]

    return run
