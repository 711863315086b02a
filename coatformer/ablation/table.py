"""A study's finished runs as one table."""

import json
from pathlib import Path

import numpy as np
import torch
from scipy.stats import dunnett

from ..benchmark.measure import benchmark
from ..benchmark.report import format_headline
from ..benchmark.steps import TimedModel
from ..errors import pluralize
from ..evaluation.evaluate import METRICS
from ..runtime.tables import markdown_table
from ..weights.network import create_network
from ..weights.store import open_model

_BATCH_SIZE, _SIGNIFICANCE_LEVEL = 8, 0.05


def format_results_table(runs: dict[str, list[Path]], metric_names: tuple[str, ...]) -> str:
    """`runs` maps each variant, baseline first, to its work_dirs. The first available of `metric_names` is compared."""
    metrics = [[json.loads((run / METRICS).read_bytes()) for run in work_dirs] for work_dirs in runs.values()]
    metric_name = next(metric_name for metric_name in metric_names if metric_name in metrics[0][0])
    scores = np.array([[run[metric_name] for run in variant] for variant in metrics])

    first_runs = [str(work_dirs[0].resolve()) for work_dirs in runs.values()]
    networks = [TimedModel.from_name(run) for run in first_runs]
    size = open_model(first_runs[0]).require_spec().size or 224
    report = benchmark(networks, [size], [_BATCH_SIZE])

    rows: list[list[str]] = []
    for name, network, timing, row, significance in zip(
        runs, networks, report.results, scores, _test_significance(scores), strict=True
    ):
        with torch.device("meta"):
            parameters = create_network(str(network.architecture), **network.arguments).parameters()
        cost = [f"{sum(p.numel() for p in parameters) / 1e6:.2f}M"]
        cost += ["-", "-"] if timing.error else [f"{timing.gmacs:.3f}", f"{timing.images_per_second:.1f}"]
        std_text = f" ± {row.std(ddof=1):.1f}" if len(row) > 1 else ""
        change = f"{row.mean() - scores[0].mean():+.1f}" if rows else ""
        rows.append([name, *cost, f"{row.mean():.1f}{std_text}", change, significance])
    header = ["variant", "parameters", "GMACs", "images/s", metric_name, "change", "significant"]
    seed_count_text = pluralize(scores.shape[1], "seed")
    method = (
        f"{metric_name} is the mean ± the standard deviation over {seed_count_text}. A change is significant if "
        f"Dunnett's test against the baseline gives p < {_SIGNIFICANCE_LEVEL}. Costs are those of the folded network "
        f"without detection or segmentation heads, at {size}×{size} in batches of {_BATCH_SIZE}. Only the default "
        f"attention has its matrices multiplied out, so a simpler one can cost more. {format_headline(report)}."
    )
    return f"{markdown_table(header, rows)}\n{method}\n"


def _test_significance(scores: np.ndarray) -> list[str]:
    """Dunnett's test pools the variants' variances, and corrects for multiple comparisons."""
    if len(scores) == 1 or not scores.var(1).any():
        return ["", *["unknown"] * (len(scores) - 1)]
    p_values = dunnett(*scores[1:], control=scores[0], rng=0).pvalue
    return ["", *("yes" if p_value < _SIGNIFICANCE_LEVEL else "no" for p_value in p_values)]
