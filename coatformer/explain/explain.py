"""`explain`: visualizations of a model's attention, over files and directories."""

from pathlib import Path

from ..inference.inputs import InputPaths, read_input_image
from ..inference.output_directory import OutputDirectory
from ..inference.summary import OutputSummary, show_progress
from .explainer import Explainer
from .figure import draw_explanation

EXPLANATIONS = "explanations"


def explain(model: str | Path, images: InputPaths, out: str | Path, label: str | None = None) -> OutputSummary:
    """Draw the backbone's attention for each of `images`, and Grad-CAM for the class `label` or the predicted one."""
    directory, explainer = OutputDirectory(images, out), Explainer(model, label)
    output_names = {path: f"{EXPLANATIONS}/{name}.png" for path, name in directory.input_names.items()}
    summary = OutputSummary(directory.path)
    with directory.reserve_outputs(list(output_names.values())):
        for path, name in show_progress(output_names.items()):
            with summary.skip_unreadable():
                image = read_input_image(path, explainer.model.spec.pixels)
                summary.pictures.append(directory.save_image(name, draw_explanation(image, explainer(image))))
    return summary
