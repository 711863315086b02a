"""Train our n recipes and other libraries' models for equal CPU time: python benchmarks/peers.py DATA_ROOT

DATA_ROOT has the directories bccd, facades, camvid and cracks. Each run has its own process and one thread. Its result
is appended to --results, and a run that is there already is not repeated. docs/peers.md describes the method.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import peers_baselines
import torch
from mmengine.config import DictAction
from peers_budget import Budget
from peers_scoring import score_detector, score_segmenter

from coatformer import api
from coatformer.memory import keep_freed_memory
from coatformer.runtime.tables import markdown_table

TASKS = {"bccd": "detection", "facades": "detection", "camvid": "segmentation", "cracks": "segmentation"}
IGNORE_INDICES = {"camvid": 11}
BASELINES = {"detection": peers_baselines.DETECTORS, "segmentation": peers_baselines.SEGMENTERS}


def measure_run(data_root: Path, data: str, system: str, seconds: float, seed: int, overrides: dict[str, Any]) -> dict:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    keep_freed_memory()
    dataset, budget = api.check(data_root / data, TASKS[data], ignore_index=IGNORE_INDICES.get(data)), Budget(seconds)
    dataset.refuse_problems()
    is_detection = dataset.task == "detection"
    with tempfile.TemporaryDirectory() as directory:
        if system == "coatformer":
            import peers_recipes  # here, so that a baseline's start-up time excludes it

            train = peers_recipes.train_detector if is_detection else peers_recipes.train_segmenter
            predict = train(dataset, budget, Path(directory), {"randomness.seed": seed, **overrides})
        else:
            train = peers_baselines.train_detector if is_detection else peers_baselines.train_segmenter
            predict = train(replace(BASELINES[dataset.task][system], **overrides), dataset, budget)
        return {"metrics": (score_detector if is_detection else score_segmenter)(predict, dataset), **asdict(budget)}


def load_or_measure_run(run: dict[str, Any], data_root: Path, results_path: Path) -> dict[str, Any]:
    lines = results_path.read_text().splitlines() if results_path.exists() else []
    for result in map(json.loads, lines):
        if result["run"] == json.loads(json.dumps(run)):
            return result
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        result = {"run": run, **executor.submit(measure_run, data_root, **run).result()}
    results_path.parent.mkdir(parents=True, exist_ok=True)
    with results_path.open("a") as file:
        print(json.dumps(result), file=file)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--data", nargs="+", choices=TASKS, default=list(TASKS))
    systems = [*peers_baselines.DETECTORS, *peers_baselines.SEGMENTERS, "coatformer"]
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--seconds", nargs="+", type=float, default=[100.0], help="CPU time of each training loop")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=Path("work_dirs/peers.jsonl"))
    override_help = "KEY=VALUE: config keys for coatformer, and otherwise fields of `Baseline`"
    parser.add_argument("--overrides", nargs="+", action=DictAction, default={}, help=override_help)
    arguments = parser.parse_args()

    runs = [
        {"data": data, "system": system, "seconds": seconds, "seed": arguments.seed, "overrides": arguments.overrides}
        for data in arguments.data
        for system in arguments.systems
        if system == "coatformer" or system in BASELINES[TASKS[data]]
        for seconds in arguments.seconds
    ]
    rows = []
    for run in runs:
        result = load_or_measure_run(run, arguments.data_root, arguments.results)
        costs = [f"{result[key]:.0f}" for key in ("startup_seconds", "training_seconds", "image_count")]
        metrics = ", ".join(f"{name} {value:.1f}" for name, value in result["metrics"].items())
        rows.append([run["data"], run["system"], *costs, metrics])
    print(markdown_table(["data", "system", "start-up (s)", "training (s)", "images", "score"], rows))


if __name__ == "__main__":
    main()
