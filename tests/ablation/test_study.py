"""`tools/ablate.py`."""

import statistics
from pathlib import Path

import data_sets
import numpy as np
import pytest
from runs import NARROW_FLAGS, read_json
from safetensors.torch import load_file

from coatformer.ablation.table import _test_significance
from coatformer.benchmark import timing
from coatformer.cli import ablate_script

STUDY_ARGUMENTS = [
    "classify_coatformer_n",
    "--data",
    "d",
    "--size",
    "32",
    "--epochs",
    "1",
    "--work-dir",
    "s",
    *NARROW_FLAGS,
]


@pytest.mark.slow
def test_study_skips_finished_runs_and_tabulates_them(cli, monkeypatch):
    monkeypatch.setattr(timing, "_MIN_ROUND_SECONDS", 1e-9)
    data_sets.write_class_directories("d", count=10)
    Path("list").write_text("mixer=conv,encoder=none\n\n# a note\n")
    assert cli(*STUDY_ARGUMENTS, "--variants", "@list", "--seeds", "0", entry=ablate_script)[0] == 0
    first_run_files = data_sets.read_all_files("s/baseline/seed_0")
    status, printed, _ = cli(*STUDY_ARGUMENTS, "--variants", "@list", "--seeds", "0", "1", entry=ablate_script)
    assert status == 0 and "seed 0" not in printed and data_sets.read_all_files("s/baseline/seed_0") == first_run_files

    table = Path("s/table.md").read_text(encoding="utf-8")
    assert table in printed
    for name, line in zip(("baseline", "mixer=conv,encoder=none"), table.splitlines()[2:], strict=False):
        scores = [read_json("s", name, f"seed_{seed}", "metrics.json")["top1"] for seed in (0, 1)]
        weights = load_file(f"s/{name}/seed_0/model/model.safetensors")
        parameter_count = sum(x.numel() for key, x in weights.items() if "running" not in key and x.ndim)
        assert f"`{name}`" in line and f"{parameter_count / 1e6:.2f}M" in line
        assert f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}" in line

    status, _, error = cli(*STUDY_ARGUMENTS, "--epochs", "2", "--variants", "@list", entry=ablate_script)
    assert status == 2 and "another epochs" in error
    data_sets.write_noise_image("d/bird/1.png")
    status, _, error = cli(*STUDY_ARGUMENTS, "--variants", "@list", entry=ablate_script)
    assert status == 2 and "another data" in error


@pytest.mark.slow
def test_baseline_ignores_pretrained_weights(cli, monkeypatch):
    monkeypatch.setattr("coatformer.ablation.study.format_results_table", lambda *_: "")
    data_sets.write_class_directories("d")
    assert cli(*STUDY_ARGUMENTS[: -len(NARROW_FLAGS)], "--variants", "", "--seeds", "0", entry=ablate_script)[0] == 0
    assert read_json("s/baseline/seed_0/model/config.json")["origin"]["start"] is None


def test_significance_depends_on_the_variance_across_seeds():
    assert _test_significance(np.array([[50, 51, 52], [51, 52, 53], [60, 61, 62]])) == ["", "no", "yes"]
    assert _test_significance(np.array([[50], [70]])) == ["", "unknown"]


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("xcit", "KEY=VALUE"),
        ("mixer=conv,attn_fusion=add", "cannot apply"),
        ("mixr=conv", "no keyword mixr"),
        ("param_scheduler.1.type=CyclicLR", "no scheduler"),
        ("optim_wrapper.optimizer.rate=1", "rate"),
    ],
)
def test_invalid_variant_fails_before_the_first_run(cli, variant, message):
    data_sets.write_class_directories("d")
    status, _, error = cli(*STUDY_ARGUMENTS, "--variants", variant, "--variants", "encoder=none", entry=ablate_script)
    assert status == 2 and message in error and not Path("s").exists()
