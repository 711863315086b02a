"""An `Explanation` as one figure: a column for each stage, and a row for each kind of map."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from PIL import Image, ImageOps

from ..visualization.drawing import truncate_text_and_find_font
from .explainer import Explanation

_TILE_SIZE = 300


def draw_explanation(image: Image.Image, explanation: Explanation) -> Image.Image:
    thumbnail, stages = ImageOps.contain(image, (_TILE_SIZE, _TILE_SIZE)), explanation.stages
    map_names = [
        map_name
        for map_name in ("spatial_attention", "grad_cam", "channel_gates")
        if getattr(stages[-1], map_name) is not None
    ]
    heights = [110 if map_name == "channel_gates" else max(110, thumbnail.height) for map_name in map_names] or [
        thumbnail.height
    ]
    figure = Figure(
        (3.1 * (1 + len(stages)) + 0.7, sum(heights) / 100 + 0.35 * len(heights)), 100, layout="constrained"
    )
    grid = figure.subplots(len(heights), 1 + len(stages), squeeze=False, height_ratios=heights)
    for axes in grid.flat:
        axes.set_axis_off()
    grid[0, 0].imshow(thumbnail)
    _set_title(grid[0, 0], "The image" if "grad_cam" in map_names else "The image (no head or no object: no Grad-CAM)")

    for map_name, row in zip(map_names, grid, strict=False):
        for stage_number, (stage, axes) in enumerate(zip(stages, row[1:], strict=True), 1):
            if (values := getattr(stage, map_name)) is None:
                continue
            if map_name == "channel_gates":
                title, mappable = (
                    "gates: blocks × channels",
                    axes.imshow(values, "coolwarm", aspect="auto", interpolation="nearest", vmin=0, vmax=1),
                )
            else:
                title = f"Grad-CAM: {explanation.label}"
                if map_name == "spatial_attention":
                    values = values.mean(0)
                    title, values = f"attention: peak {values.max() * values.size:.1f}× the mean", values - values.min()
                heatmap = explanation.on_image(values, stage.stride, thumbnail.size)
                # Pixels outside the network's input crop are dimmed, and have no overlay.
                axes.imshow(
                    np.asarray(thumbnail.convert("L")) / np.where(np.isnan(heatmap), 3, 1), "gray", vmin=0, vmax=255
                )
                mappable = axes.imshow(
                    heatmap / (np.nan_to_num(heatmap).max() or 1), "turbo", alpha=0.55, vmin=0, vmax=1
                )
            _set_title(axes, f"Stage {stage_number} {title}")
        figure.colorbar(mappable, ax=row, ticks=[0, 0.5, 1], pad=0.01, fraction=0.02)
    return Image.frombuffer("RGBA", *reversed(FigureCanvasAgg(figure).print_to_buffer())).convert("RGB")


def _set_title(axes: Axes, text: str) -> None:
    text, font = truncate_text_and_find_font(text, 13)
    axes.set_title(text, loc="left", parse_math=False, fontproperties=FontProperties(fname=str(font.path), size=9))
