"""A run's `report.html`."""

from pathlib import Path
from typing import Any

from ..engine.metrics import EvaluationResult, select_main_metrics
from ..evaluation.report import (
    Example,
    Gallery,
    create_label_draw_fn,
    create_prediction_draw_fn,
    draw_pictures,
    render_result,
)
from ..inference.predictor import Predictor
from .plan import TrainingPlan

_EXAMPLE_COUNT = 4


def render_report(
    plan: TrainingPlan,
    result: EvaluationResult,
    history: dict[str, list[tuple[int, float]]],
    predictor: Predictor | None,
) -> str:
    """Without `predictor` the report has no examples, and reads no image."""
    curves = {
        name: _scale_curve(points, max(history["loss"])[0])
        for name, points in select_main_metrics(history).items()
        if "loss" in history
    }
    title = Path(plan.task.cfg.work_dir).resolve().name
    galleries = _create_galleries(plan, result.images, predictor) if predictor else []
    return render_result(title, result.notes + plan.decisions, result, galleries, curves=curves)


def _scale_curve(points: list[tuple[int, float]], iterations: int) -> dict[str, Any]:
    """The points in a box of 100 × 100, with the origin at its top left."""
    max_value = max(value for _, value in points) or 1
    return {
        "points": [(100 * x / iterations, 100 - 100 * y / max_value) for x, y in points],
        "top": max_value,
        "end": iterations,
    }


def _create_galleries(plan: TrainingPlan, images: list[tuple[float, str]], predictor: Predictor) -> list[Gallery]:
    draw_fns = {"labels": create_label_draw_fn(plan.dataset)} if plan.dataset else {}
    draw_fns["prediction"] = create_prediction_draw_fn(predictor)

    def create_example(score: float, name: str) -> Example:
        path = Path(name)
        return Example(f"{path.parent.name}/{path.name}", f"{score:.2f}", draw_pictures(path, draw_fns))

    best_count, description = min(_EXAMPLE_COUNT, (len(images) + 1) // 2), plan.task.evaluation.image_score_name
    groups = {"Best": images[:best_count], "Worst": images[best_count:][::-1][:_EXAMPLE_COUNT]}
    return [
        Gallery(f"{heading} predictions", f"By the {description}.", [create_example(*image) for image in group])
        for heading, group in groups.items()
    ]
