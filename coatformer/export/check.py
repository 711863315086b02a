"""An ONNX graph's outputs against PyTorch's, and which step is at fault if they differ."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.images import read_image
from ..data.shapes import draw_shapes
from ..errors import UsageError
from ..runtime.arrays import Shape
from ..runtime.onnx_session import open_session
from ..tasks.base.inference import InferenceModel
from ..weights.onnx_network import INPUT_NAME

_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.5

Outputs = Sequence[Tensor]
Pairs = Sequence[tuple[Outputs, Outputs]]  # for each input, the expected and the actual outputs
Probe = tuple[Tensor, Any]  # an input, and mmengine's description of it if the pipeline made it
Override = dict[str, float]


class Rules(Protocol):
    """What the export needs to know about a model's outputs."""

    supports_batches: bool
    """Whether the file takes more than one image at a time."""
    unit: str
    """What `compute_agreement` counts."""
    float_layers: Sequence[str]
    """The names of layers that int8 leaves alone."""
    overrides: Sequence[Override]
    """The check runs once with each. They replace buffers of the exportable form, and never reach the file."""

    def compute_expected(self, image: Tensor, samples: Any, override: Override) -> Outputs: ...

    def compute_error(self, pairs: Pairs, int8: bool) -> float: ...

    def compute_agreement(self, pairs: Pairs) -> float | None: ...


class TensorRules:
    """For outputs that can be compared value by value."""

    supports_batches, unit = True, "images or pixels"
    float_layers: Sequence[str] = ()
    overrides: Sequence[Override] = ({},)

    def __init__(self, exportable: nn.Module, outputs: list[str]) -> None:
        self.exportable, self.has_classes = exportable, outputs == ["logits"]

    def compute_expected(self, image: Tensor, samples: Any, override: Override) -> Outputs:
        return _create_pytorch_runner(self.exportable, override)(image)

    def compute_error(self, pairs: Pairs, int8: bool) -> float:
        """Return the largest relative L2 error of an output."""
        return max(
            float((actual - expected).norm() / (expected.norm() + 1e-12)) if expected.shape == actual.shape else 1.0
            for pair in pairs
            for expected, actual in zip(*pair, strict=True)
        )

    def compute_agreement(self, pairs: Pairs) -> float | None:
        same = [(expected[0].argmax(1) == actual[0].argmax(1)).float().mean().item() for expected, actual in pairs]
        return sum(same) / len(same) if self.has_classes else None


def create_probe(model: InferenceModel, image: Image.Image, static_shape: Shape | None) -> Probe:
    """Preprocess an image, and pad it to `static_shape` as prediction does."""
    inputs, samples = model.preprocess_images(image)
    if static_shape and samples:
        height, width = samples[0].img_shape
        inputs = model.backend.pad_to_shape(inputs[..., :height, :width], static_shape, model.spec.pad_value)
    return inputs, samples


def create_synthetic_probes(model: InferenceModel, supports_batches: bool, static_shape: Shape | None) -> list[Probe]:
    """Drawn shapes, in inputs that were not traced: one from the pipeline, and other batches and odd sides."""
    with tempfile.TemporaryDirectory() as directory:
        draw_shapes(Path(directory), train=3, val=0, size=256)
        scenes = [read_image(path).resize((301, 211)) for path in sorted(Path(directory).rglob("*.png"))]
    noise_image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (211, 301, 3), dtype=np.uint8))
    scenes = [Image.blend(scene, noise_image, 0.15) for scene in scenes]  # flat colors would tie
    if static_shape:
        return [create_probe(model, scene, static_shape) for scene in scenes]
    first, *others = map(model.preprocess_images, scenes)
    probes, generator = [first], torch.Generator().manual_seed(0)
    height, width = first[0].shape[2:]
    for (image, _), batch, size in zip(others, (3, 1), [(67, 129), (height + 96, width + 37)], strict=True):
        image = image if model.has_fixed_size else F.interpolate(image, size)
        noise = torch.randn(batch if supports_batches else 1, *image.shape[1:], generator=generator)
        probes.append((image + 0.2 * noise, None))
    return probes


@dataclass
class ExportCheck:
    """`exportable` is the task's exportable form of the model, and `folded` the copy of it that was traced."""

    rules: Rules
    exportable: nn.Module
    folded: nn.Module

    @torch.no_grad()
    def verify_graph(self, graph: onnx.ModelProto, probes: list[Probe], int8: bool = False) -> tuple[float, Pairs]:
        """The error of `graph`, and both sides' outputs. Raises UsageError if it is above the limit."""
        overrides = self.rules.overrides[: 1 if int8 else None]  # int8 is checked on the user's own images
        expected = [self.rules.compute_expected(*probe, override) for override in overrides for probe in probes]

        def compare_outputs(
            runner: Callable[[Any, Override], Callable[[Tensor], Outputs]], model: Any
        ) -> tuple[float, Pairs]:
            networks = (runner(model, override) for override in overrides)
            pairs = list(zip(expected, [network(x) for network in networks for x, _ in probes], strict=True))
            finite = all(values.isfinite().all() for pair in pairs for side in pair for values in side)
            return self.rules.compute_error(pairs, int8) if finite else torch.nan, pairs

        error, pairs = compare_outputs(_create_onnx_runner, graph)
        limit = _INT8_TOLERANCE if int8 else _TOLERANCE
        if error <= limit:
            return error, pairs
        unfolded = compare_outputs(_create_pytorch_runner, self.exportable)[0]
        if np.isnan(unfolded):
            _raise_export_error(
                "the model gives values that are not finite in PyTorch itself, so its weights are at fault"
            )
        _require_tolerance(
            "the model's exportable form differs from its own prediction, both in PyTorch", unfolded, limit
        )
        folded = compare_outputs(_create_pytorch_runner, self.folded)[0]
        _require_tolerance("the folded network's output differs from PyTorch's unfolded one", folded, limit)
        runtime = "the int8 graph" if int8 else "ONNX Runtime"
        _require_tolerance(f"the exportable form is right in PyTorch, but {runtime} differs from it", error, limit)
        return error, pairs


def _create_pytorch_runner(module: nn.Module, override: Override) -> Callable[[Tensor], Outputs]:
    buffers = {name: torch.tensor([value]) for name, value in override.items()}
    return lambda image: [y] if isinstance(y := torch.func.functional_call(module, buffers, image), Tensor) else y


def _create_onnx_runner(graph: onnx.ModelProto, override: Override) -> Callable[[Tensor], Outputs]:
    graph = copy.deepcopy(graph) if override else graph
    for name, value in override.items():
        (tensor,) = (tensor for tensor in graph.graph.initializer if tensor.name == name)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.array([value], np.float32), name))
    session = open_session(graph.SerializeToString())

    def network(image: Tensor) -> Outputs:
        try:
            return [torch.from_numpy(values) for values in session.run(None, {INPUT_NAME: image.numpy()})]
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            _raise_export_error(f"ONNX Runtime fails on an input of {tuple(image.shape)}: {error}")

    return network


def _require_tolerance(fault: str, error: float, limit: float) -> None:
    if np.isnan(error):
        _raise_export_error(f"{fault}: it gives values that are not finite")
    if error > limit:
        _raise_export_error(f"{fault}: the relative error is {error:.2g}, and the limit is {limit}")


def _raise_export_error(reason: str) -> NoReturn:
    raise UsageError(f"nothing was written: {reason}")
