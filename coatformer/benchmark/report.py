"""A benchmark as a table, and as a plot of time against image size."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..errors import UsageError, pluralize
from ..runtime.atomic import require_writable, write_atomically
from ..runtime.tables import markdown_table
from .measure import Benchmark, Result

_COLUMNS = {
    "ms": ("latency_ms", ".1f"),
    "spread": ("spread", ".0%"),
    "÷ first": ("relative_time", ".2f"),
    "images/s": ("images_per_second", ".2f"),
    "peak MB": ("peak_memory_mb", ".0f"),
    "GMACs": ("gmacs", ".2f"),
    "of matmul": ("matmul_share", ".0%"),
}
_FORMATS = (".png", ".svg", ".pdf")


def format_headline(report: Benchmark) -> str:
    setup = report.setup
    threads = pluralize(setup["threads"], "thread")
    kernels = ", all on the same kernels" if setup["same_kernels"] else ""
    return f"{str(setup['step']).capitalize()} in {setup['precision']} on {setup['device']}, {threads}{kernels}"


def format_table(report: Benchmark) -> str:
    def format_row(result: Result) -> list[str]:
        values = [(getattr(result, key), style) for key, style in _COLUMNS.values()]
        case = [result.model, result.backend, "{}×{}".format(*result.size), str(result.batch_size)]
        return case + ["-" if value is None else format(value, style) for value, style in values]

    rates = sorted({f"{rate:.1f}" for result in report.results if (rate := result.matmul_gmacs_per_second)}, key=float)
    matmul = (
        f" Square matrices multiply at {' to '.join(dict.fromkeys([rates[0], rates[-1]]))} GMAC/s." if rates else ""
    )
    rows = markdown_table(
        ["model", "backend", "size", "batch", *_COLUMNS], [format_row(result) for result in report.results]
    )
    return f"{format_headline(report)}. Medians of {pluralize(report.setup['rounds'], 'round')}.{matmul}\n\n{rows}"


def check_plot_file(path: Path) -> None:
    if path.suffix not in _FORMATS or path.is_dir():
        raise UsageError(f"--plot must name a file that ends in {' or '.join(_FORMATS)}, not {path}")
    require_writable(path)


def save_plot(report: Benchmark, path: Path) -> None:
    """Two panels: the time for an image, and for a million pixels, which is level where time grows with the area."""
    lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for result in report.results:
        if result.images_per_second:
            name = f"{result.model}, {result.backend}, batch {result.batch_size}"
            lines[name].append((math.sqrt(math.prod(result.size)), 1e3 / result.images_per_second))
    ticks = {
        math.sqrt(h * w): f"{h}" if h == w else f"{h}×\n{w}" for h, w in (result.size for result in report.results)
    }

    with rc_context({"text.parse_math": False}):  # a model's name is a path, and may hold $
        figure = Figure((9, 3.8), dpi=110, layout="constrained")
        figure.suptitle(format_headline(report))
        per_image, per_pixel = figure.subplots(1, 2)
        for points in map(sorted, lines.values()):
            per_image.plot(*zip(*points, strict=True), marker="o")
            per_pixel.plot(*zip(*((side, 1e6 * ms / side**2) for side, ms in points), strict=True), marker="o")
        per_image.set(yscale="log", ylabel="ms for an image")
        per_image.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        per_image.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        per_pixel.set(ylabel="ms for a million pixels", ylim=(0, 1.1 * per_pixel.get_ylim()[1]))
        for axes in (per_image, per_pixel):
            axes.set(xscale="log", xlabel="image size")
            axes.set_xticks(list(ticks), list(ticks.values()))
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
        per_pixel.legend(per_pixel.lines, list(lines), fontsize="small")
        with write_atomically(path) as scratch:
            figure.savefig(scratch, format=path.suffix[1:])
