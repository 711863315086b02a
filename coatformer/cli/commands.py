"""What each command calls and prints. The imports are late, so that --help works without the extras."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, format_list, pluralize
from ..runtime.tables import markdown_table

if TYPE_CHECKING:
    from ..evaluation.report import Table


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def demo(epochs: int | None) -> None:
    from ..workflows.demo import demo

    demo(epochs)


def train(recipe: str, **options: Any) -> None:
    if is_main_process():  # the imports take up to 20 seconds
        print(f"Loading PyTorch and {recipe}.", flush=True)
    from ..training.run import train

    train(recipe, **options | ({"resume": True} if options["resume"] == "auto" else {}))


def ablate(seeds: list[int] | None, **options: Any) -> None:
    from ..ablation.study import DEFAULT_SEEDS, run_ablation

    table = run_ablation(seeds=seeds or DEFAULT_SEEDS, **options)
    if is_main_process():
        print(table, end="")


def check(data_root: str, out: str, **options: Any) -> None:
    from ..data.loading import read_data_set
    from ..data.summary import format_class_table, format_summary_line
    from ..runtime.atomic import write_without_overwriting
    from ..visualization.drawing import draw_contact_sheet

    data = read_data_set(data_root, **options)
    print(format_summary_line(data), *data.notes, "", format_class_table(data), "", sep="\n")
    path = Path(out, f"{data.root.name}.jpg")
    if Path(os.path.realpath(path)).is_relative_to(data.root):
        print(f"No contact sheet: {out} is inside the data directory, which is never written to. Pass another --out.")
    elif sheet := draw_contact_sheet(data):
        try:
            buffer = io.BytesIO()
            sheet.save(buffer, "JPEG", quality=90)
            path = write_without_overwriting(path, buffer.getvalue())
            print(f"The labels are drawn on some of the images in {path}.")
        except OSError as error:
            print(f"No contact sheet: cannot write {path} ({error.strerror}). Pass another --out.")
    data.refuse_problems()
    if data.suspected_errors:
        print("Nothing prevents training, but check the labels that are named above.")
    else:
        print("No problems found.")


def test(as_json: bool, show: bool = False, wait_time: float = 0, **options: Any) -> None:
    from ..engine.metrics import select_overall_metrics
    from ..evaluation.evaluate import evaluate
    from ..evaluation.report import create_class_table

    with contextlib.redirect_stdout(sys.stderr):  # whatever a library prints, standard output is the result alone
        result = evaluate(show_seconds=wait_time if show else None, **options)
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(result.metrics))
        return
    _print_tables([create_class_table(result)])
    for _, metrics in itertools.groupby(select_overall_metrics(result.metrics).items(), lambda m: "segm" in m[0]):
        print("  ".join(f"{name} {value:.1f}" for name, value in metrics))
    _print_report_path(options.get("out"))


def compare(as_json: bool, **options: Any) -> None:
    from ..workflows.compare import compare

    with contextlib.redirect_stdout(sys.stderr):
        comparison = compare(**options)
    if as_json:
        print(json.dumps(dataclasses.asdict(comparison)))
        return
    _print_tables(comparison.create_tables())
    if names := comparison.list_differing_images():
        print(f"They differ most on {', '.join(names[:5])}.")
    _print_report_path(options["out"])


def predict(
    model: str, images: list[str], out: str, threshold: list[tuple[str | None, float]] | None, **options: Any
) -> None:
    from ..inference.predict import predict
    from ..inference.summary import PREDICTIONS, TABLE

    result = predict(model, images, out, threshold=dict(threshold) if threshold else None, **options)
    path = Path(out, {None: PREDICTIONS, "csv": TABLE}.get(options["format"], ""))
    beside = " and the pictures beside it" if result.pictures else ""
    print(f"Predicted {pluralize(result.count, 'image')}. See {path}{beside}.")
    if paths := result.without_objects:
        print(f"No objects in {pluralize(len(paths), 'image')}: {format_list(dict.fromkeys(paths))}.")
    _raise_for_unreadable(result.unreadable)


def explain(model: str, images: list[str], out: str, label: str | None) -> None:
    from ..explain.explain import EXPLANATIONS, explain

    result = explain(model, images, out, label)
    print(f"Explained {pluralize(len(result.pictures), 'image')}. See {Path(out, EXPLANATIONS)}.")
    _raise_for_unreadable(result.unreadable)


def export(model: str, out: str, int8: bool, calibrate: str | None, size: tuple[int, int] | None) -> None:
    from ..export.onnx_file import export

    result = export(model, out, int8, calibrate, size=size)
    shapes = format_list("×".join(map(str, shape)) for shape in result.shapes)
    print(f"ONNX Runtime is within a relative error of {result.error:.1e} of PyTorch, on inputs of {shapes}.")
    if result.agreement is not None:
        checked = f"Images checked, and not calibrated on: {result.images}."
        print(f"{checked} It gives PyTorch's class to {result.agreement:.1%} of the {result.unit}.")
    if result.score_before and result.score_after:
        from ..engine.metrics import select_main_metrics

        for name, value in select_main_metrics(result.score_before).items():
            print(f"{name} {value:.1f} -> {result.score_after[name]:.1f}")
    print(f"Wrote {result.path}, {result.path.stat().st_size / 1e6:.1f} MB.")


def benchmark(as_json: bool, plot: str | None, **options: Any) -> None:
    from ..benchmark import report as benchmark_report
    from ..benchmark.measure import benchmark

    if plot:
        benchmark_report.check_plot_file(Path(plot))
    with contextlib.redirect_stdout(sys.stderr):
        report = benchmark(**{key: value for key, value in options.items() if value is not None})
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else benchmark_report.format_table(report))
    failures = ["{} ({}, {}×{}): {}".format(r.model, r.backend, *r.size, r.error) for r in report.results if r.error]
    if plot and len(failures) < len(report.results):
        benchmark_report.save_plot(report, Path(plot))
    if failures:
        raise UsageError("\n  ".join([f"{len(failures)} of the cases could not run:", *failures]))


def self_test(device: str | None, quick: bool) -> int:
    from ..workflows.self_test import run_self_test

    report, passed = run_self_test(device, quick)
    print(report)
    return 0 if passed else 1


def publish(model: str, repository: str, public: bool) -> None:
    from ..workflows.publish import publish

    address = publish(model, repository, public)
    print(f"Published {'for everyone' if public else 'privately'}: {address}")


def _raise_for_unreadable(images: list[str]) -> None:
    if images:
        raise UsageError("\n  ".join([f"{len(images)} of the images could not be read:", *images]))


def _print_tables(tables: Iterable["Table"]) -> None:
    print("", *(markdown_table(table.header, table.rows) for table in tables if table.rows), sep="\n")


def _print_report_path(out: str | None) -> None:
    from ..evaluation.report import PER_IMAGE, REPORT

    if out:
        print(f"See {Path(out, REPORT)} and {PER_IMAGE} beside it.")
