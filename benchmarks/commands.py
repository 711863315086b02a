"""CPU seconds of the commands and API calls, for two checkouts: python benchmarks/commands.py DATA OLD NEW

DATA holds `flowers`, `facades`, `camvid` and `cracks`. OLD trains the models, which both then run. Each case has a
process of its own. Start-up counts in the commands, and not in the API calls.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

DATASETS = {"classify": ("flowers", 64), "mask_rcnn": ("facades", 4), "upernet": ("camvid", 4)}

# Prints the seconds of an image, small and large, from input file to visualization.
PREDICT_SCRIPT = """
import sys, time
from coatformer import api
from coatformer.memory import keep_freed_memory
keep_freed_memory()
def time_predict(directory, out):
    start = time.process_time()
    return len(api.predict(sys.argv[1], directory, f"{sys.argv[2]}_{out}").pictures), time.process_time() - start
time_predict("one", 0)
(_, loading), *timings = (min(time_predict(name, f"{name}{i}") for i in range(3)) for name in ("one", "small", "large"))
print(*((seconds - loading) / (count - 1) for count, seconds in timings))
"""
# Prints the median seconds of a step, loading included, once the heap has grown and the kernels are built.
TRAIN_SCRIPT = """
import statistics, sys, time
from coatformer import api
from coatformer.memory import keep_freed_memory
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
keep_freed_memory()
times = []
@HOOKS.register_module()
class StepTimerHook(Hook):
    def after_train_iter(self, runner, **_):
        times.append(time.process_time())
        if len(times) == 8:
            runner.save_checkpoint(runner.work_dir, "iter_8.pth")
        if len(times) == 20:
            print(statistics.median(b - a for a, b in zip(times[8:], times[9:])))
            sys.exit()
options = {"custom_hooks": [{"type": "StepTimerHook"}]}
api.train(sys.argv[1], data=sys.argv[2], work_dir=sys.argv[3], batch_size=int(sys.argv[4]), cfg_options=options)
"""


def measure_process(checkout: Path, *arguments: object) -> tuple[float, list[float]]:
    """A Python process's CPU seconds, and the numbers on its last line if it is one of the scripts above."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    values = (
        list(map(float, result.stdout.splitlines()[-1].split()))
        if {PREDICT_SCRIPT, TRAIN_SCRIPT} & set(arguments)
        else []
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "old", "new"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()
    checkouts = {"old": arguments.old, "new": arguments.new}

    def print_row(name: str, old: float, new: float) -> None:
        print(f"| {name} | {old:.3g} | {new:.3g} | {old / new:.1f} |", flush=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        image_paths = sorted((arguments.data / "facades" / "valid").glob("*.jpg"))
        for directory, count, size in (("one", 1, (384, 384)), ("small", 32, (384, 384)), ("large", 4, (4000, 3000))):
            Path(directory).mkdir()
            for i, path in enumerate(image_paths[:count]):
                Image.open(path).resize(size).save(f"{directory}/{i}.jpg", quality=92)
        for kind, (directory, batch) in DATASETS.items():
            flags = [f"{kind}_coatformer_n", arguments.data / directory]
            print_row(
                f"a step of `{flags[0]}`",
                *(
                    measure_process(c, "-c", TRAIN_SCRIPT, *flags, f"{n}_{kind}", batch)[1][0]
                    for n, c in checkouts.items()
                ),
            )
            times = [
                measure_process(c, "-c", PREDICT_SCRIPT, f"old_{kind}/iter_8.pth", f"out_{n}_{kind}")[1]
                for n, c in checkouts.items()
            ]
            for size, pair in zip(("384×384", "4000×3000"), zip(*times, strict=True), strict=True):
                print_row(f"`api.predict`, {kind}, for an image of {size}", *pair)
        flags = ["mask_rcnn_coatformer_t", arguments.data / "facades"]
        print_row(
            f"a step of `{flags[0]}`",
            *(measure_process(c, "-c", TRAIN_SCRIPT, *flags, f"{n}_t", 1)[1][0] for n, c in checkouts.items()),
        )

        print(f"`import timm` takes {measure_process(arguments.new, '-c', 'import timm')[0]:.2f}")
        models = {kind: f"old_{kind}/iter_8.pth" for kind in DATASETS}
        commands = {"--help": ["--help"], "check": ["check", arguments.data / "cracks"]}
        for kind, (directory, _) in DATASETS.items():
            commands[f"predict, {kind}, one image"] = ["predict", models[kind], "one", "--out", f"OUT_{kind}"]
            commands[f"test, {kind}"] = ["test", models[kind], "--data", arguments.data / directory]
        commands["explain, classify, one image"] = ["explain", models["classify"], "one", "--out", "OUT_maps"]
        commands["export, classify"] = ["export", models["classify"], "--out", "OUT_.onnx"]
        for name, command_arguments in commands.items():
            command_lines = {
                c: [f"{n}_{w}" if str(w).startswith("OUT_") else w for w in command_arguments]
                for n, c in checkouts.items()
            }
            print_row(
                f"`coatformer` {name}",
                *(measure_process(c, "-m", "coatformer", *line)[0] for c, line in command_lines.items()),
            )


if __name__ == "__main__":
    main()
