"""Two processes on loopback, started by `torchrun` without `--launcher`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import data_sets
import pytest
from runs import NARROW_FLAGS, SHALLOW_FLAGS, STORED, TOOLS, read_json

from coatformer import api

pytestmark = pytest.mark.slow

# Each process records whether its data check decodes images, and trains every task, so that the imports run once.
# It ends by running the script in its arguments.
SCRIPT = """
import os, runpy, sys
from coatformer.cli import main
from coatformer.data import inspection

read = inspection.decode_image
def record_rank(*arguments, **options):
    open(f"checked_by_{os.environ['RANK']}", "w").close()
    return read(*arguments, **options)
inspection.decode_image = record_rank

for line in open("commands"):
    assert main(line.split()) == 0

sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_torchrun(*arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([*launch, "--nproc-per-node=2", *arguments], capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module")
def job(tmp_path_factory, get_run):
    """One launch, whose last command fails. Each data set has three validation images."""
    directory = tmp_path_factory.mktemp("torchrun")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        data = {
            "classify": data_sets.write_class_directories("a", data_sets.NAMES),
            "mask_rcnn": data_sets.write_shapes("b", val=3),
            "upernet": data_sets.write_mask_directories("c", count=15),
            "distill": data_sets.write_class_directories("d", count=25),
        }
        (data_sets.write_class_directories("broken") / "cat" / "empty.jpg").touch()
        Path("teacher").symlink_to(STORED / "classify")
        shallow = ["--size 32", *SHALLOW_FLAGS]
        options = {
            "classify": ["--epochs 50 --early-stopping-epochs 1", *shallow],
            "mask_rcnn": [f"--epochs 1 --weights {get_run('mask_rcnn').folder}", *NARROW_FLAGS],
            "upernet": ["--epochs 2", *shallow],
            "distill": ["--epochs 2", *shallow, "model.teacher.model_name=teacher model.teacher.size=32"],
        }
        options["mask_rcnn"].append("optim_wrapper.optimizer.lr=1e-5")  # its one step has no warm-up
        commands = [
            f"train {kind}_coatformer_n --data {data[kind]} --work-dir {kind} {' '.join(options[kind])}"
            for kind in data
        ]
        Path("script.py").write_text(SCRIPT)
        Path("commands").write_text("\n".join([*commands, "test upernet --data c --json"]))
        result = run_torchrun("script.py", TOOLS / "train.py", "classify_coatformer_n", "--data", "broken")
    return SimpleNamespace(directory=directory, data=data, result=result)


def test_distributed_scores_equal_single_process_scores(job, monkeypatch):
    monkeypatch.chdir(job.directory)
    output = job.result.stdout
    assert "empty.jpg" in job.result.stderr, job.result.stderr[-3000:]  # so all earlier commands succeeded
    assert output.count("in each of 2 processes") == output.count("3 validation images") == 4
    assert [path.name for path in Path().glob("checked_by_*")] == ["checked_by_0"] and not Path(".dist_test").exists()

    for kind in ("classify", "mask_rcnn", "upernet"):
        assert api.evaluate(kind, job.data[kind]).metrics == pytest.approx(read_json(kind, "metrics.json"), abs=0.01)
    assert read_json("mask_rcnn/metrics.json")["bbox_mAP_50"] > 10
    (printed_scores,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert printed_scores == pytest.approx(read_json("upernet/metrics.json"), abs=0.01)

    distributed_metrics = read_json("distill/metrics.json")
    assert api.train("distill/config.py", resume=True, batch_size=16).metrics == pytest.approx(
        distributed_metrics, abs=0.01
    )


def test_early_stopping_ends_every_process(job):
    assert job.result.stdout.count("Stopped early") == 1 and not (job.directory / "classify/epoch_50.pth").exists()


def test_data_error_stops_all_processes_and_is_reported_once(job):
    assert job.result.returncode and job.result.stderr.count("empty.jpg: the file is empty") == 1
    assert "coatformer/training" not in job.result.stderr  # no traceback from this package
