"""What the backbone attends to (section 5 of the paper): spatial attention, channel gates and Grad-CAM."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..data.images import as_image
from ..errors import UsageError, format_list
from ..inference.model import load_inference_model
from ..models import CoAtFormer, DynamicChannelAttention, EfficientSpatialAttention
from ..tasks.base.explain import ExplainAdapter
from ..tasks.registry import get_adapter_class
from ..weights.spec import ModelSpec
from ..weights.store import open_model
from .cell_offsets import measure_cell_offsets


@dataclass
class StageMaps:
    """What one stage did with an image. Whatever the model lacks is None."""

    stride: int
    spatial_attention: np.ndarray | None
    """(blocks, h, w): each block's ESA scores, which sum to 1."""
    channel_gates: np.ndarray | None
    """(blocks, c): each block's DCA gates, from 0 to 1."""
    grad_cam: np.ndarray | None
    """(h, w): ReLU(Σ_c A_c · the mean of ∂score/∂A_c), where A is the stage's output (Selvaraju et al. 2017)."""


@dataclass
class Explanation:
    stages: list[StageMaps]
    label: str | None
    """The class that Grad-CAM explains."""
    image_size: tuple[int, int]
    input_size: tuple[int, int]
    """The width and height of the network's input."""
    box: tuple[float, ...]
    """Where that input lies in the image: left, top, right and bottom. Padding reaches past the image."""
    offsets: dict[int, float]
    """For each stride, how many of the input's pixels past stride · i cell i looks."""

    def on_image(self, values: np.ndarray, stride: int, size: tuple[int, int] | None = None) -> np.ndarray:
        """A stage's (h, w) map at each pixel of the image, or of a copy of this `size`. NaN outside the crop."""
        size = size or self.image_size
        columns, rows = (self._compute_weights(axis, size[axis], values.shape[1 - axis], stride) for axis in (0, 1))
        return rows @ values @ columns.T

    def _compute_weights(self, axis: int, pixels: int, cells: int, stride: int) -> np.ndarray:
        """(pixels, cells), for linear interpolation along one axis."""
        start, end = self.box[axis], self.box[axis + 2]
        fraction = ((np.arange(pixels) + 0.5) * self.image_size[axis] / pixels - start) / (end - start)
        coordinate = ((fraction * self.input_size[axis] - 0.5 - self.offsets[stride]) / stride).clip(0, cells - 1)
        weights = (1 - np.abs(coordinate[:, None] - np.arange(cells))).clip(0).astype(np.float32)
        weights[(fraction < 0) | (fraction > 1)] = np.nan
        return weights


class Explainer:
    """`Explainer(MODEL)(image)` gives an `Explanation`. `label` names the class for Grad-CAM."""

    def __init__(self, model: str | Path, label: str | None = None) -> None:
        stored = open_model(model)
        # Attention pools over its whole input, so the maps of separate tiles would not fit together.
        tiling = stored.require_spec().tiling
        self.model = load_inference_model(stored, size=tiling.size if tiling else None)
        self.model.module.requires_grad_(False)
        spec, self.network = self.model.spec, self.model.backbone.net
        self.adapter: ExplainAdapter = get_adapter_class(spec.task, "explain")(self.model)
        if not isinstance(self.network, CoAtFormer):
            raise UsageError(f"explain draws a CoAtFormer's attention, and the backbone here is {spec.architecture}")
        attentions = (DynamicChannelAttention, EfficientSpatialAttention)
        if not spec.labels.names and not any(isinstance(module, attentions) for module in self.network.modules()):
            raise UsageError(f"there is nothing to draw: {model} has neither DCA nor ESA, and no head for Grad-CAM")
        self.label = None if label is None else _find_class_index(spec, label)
        self.offsets = measure_cell_offsets(self.network)

    @torch.enable_grad()
    def __call__(self, image: Image.Image | str | Path) -> Explanation:
        rgb_image, spec = as_image(image, self.model.spec.pixels), self.model.spec
        inputs, samples = self.model.preprocess_images(rgb_image)
        with ExitStack() as hooks:
            recorders = [_StageRecorder(stage, hooks) for stage in self.network.stages]
            target = self.adapter.compute_gradcam_target(inputs.requires_grad_(), samples, self.label)
        strides = [stage["reduction"] for stage in self.network.feature_info]
        outputs = [stage.output for stage in recorders]
        gradients = torch.autograd.grad(target[1], outputs, materialize_grads=True) if target else [None] * len(outputs)
        return Explanation(
            list(map(_StageRecorder.create_maps, recorders, strides, gradients)),
            spec.get_caption(spec.labels.names[target[0]]) if target else None,
            rgb_image.size,
            (inputs.shape[3], inputs.shape[2]),
            self.adapter.compute_input_box(rgb_image, inputs, samples),
            self.offsets,
        )


def _find_class_index(spec: ModelSpec, label: str) -> int:
    """An ImageNet class goes by its WordNet id, by what `predict` calls it, or by any one of its words."""
    names, descriptions = spec.labels.names, spec.label_descriptions.items()
    if label in names:
        return names.index(label)
    matches = [name for name, description in descriptions if label in (description, description.partition(",")[0])]
    matches = matches or [name for name, description in descriptions if label in description.split(", ")]
    if len(matches) > 1:
        raise UsageError(
            f"'{label}' names several of the model's classes. Pass one of their ids: {format_list(matches)}."
        )
    if not matches:
        raise UsageError(
            f"'{label}' is not one of the model's classes ({format_list(map(spec.get_caption, names), 10) or 'none'})"
        )
    return names.index(matches[0])


class _StageRecorder:
    """Records one stage's output, scores and gates while `hooks` is open."""

    output: Tensor

    def __init__(self, stage: nn.Module, hooks: ExitStack) -> None:
        self.stage = stage
        self.scores: list[Tensor] = []
        self.gates: list[Tensor] = []
        for module in stage.modules():
            hooks.enter_context(module.register_forward_hook(self._record_output))

    def _record_output(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if module is self.stage:
            self.output = output
        elif isinstance(module, EfficientSpatialAttention):
            self.scores.append(module.compute_scores(inputs[0].detach()))
        elif isinstance(module, DynamicChannelAttention):
            self.gates.append(output)

    def create_maps(self, stride: int, gradient: Tensor | None) -> StageMaps:
        scores = torch.cat(self.scores).unflatten(1, self.output.shape[2:]) if self.scores else None
        gates = torch.cat(self.gates) if self.gates else None
        cam = None if gradient is None else (self.output * gradient.mean((2, 3), keepdim=True))[0].sum(0).relu()
        return StageMaps(stride, *(None if x is None else x.numpy(force=True) for x in (scores, gates, cam)))
