"""`export`: a model as an ONNX file, which is written only after ONNX Runtime has agreed with PyTorch."""

import json
import logging
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import timm
from PIL import Image
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.images import read_image
from ..data.loading import list_input_paths, read_evaluation_set
from ..errors import UsageError
from ..evaluation.evaluate import evaluate
from ..inference.model import load_inference_model
from ..runtime.arrays import Shape
from ..runtime.atomic import require_writable, write_atomically
from ..tasks.base.export import ExportAdapter
from ..tasks.registry import get_adapter_class
from ..weights.network import has_fixed_size
from ..weights.spec import ModelSpec
from ..weights.store import StoredModel, open_model
from .check import ExportCheck, Rules, TensorRules, create_probe, create_synthetic_probes
from .onnx_graph import select_attention_forms, to_onnx
from .pooling import replace_adaptive_pools
from .quantization import quantize_model

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _CHECKED_IMAGES = 128, 32
_LARGEST_FILE = 2 * 10**9  # what Protocol Buffers can hold


@dataclass
class Export:
    """What `export` wrote, and how close it is to PyTorch."""

    path: Path
    contents: str
    shapes: list[tuple[int, ...]]
    """The inputs on which the two were compared."""
    error: float
    """The largest relative error of an output. For a detector, that of most objects."""
    images: int = 0
    """For int8: how many of the user's images it was checked on."""
    agreement: float | None = None
    """For int8: the share of `unit` that keep their class."""
    unit: str = ""
    score_before: dict[str, float] | None = None
    score_after: dict[str, float] | None = None
    """For int8, where the directory has labels: the model's metrics on its validation split, and the file's."""


def export(
    model: str | Path,
    out: str | Path,
    int8: bool = False,
    calibrate: str | Path | None = None,
    *,
    size: int | tuple[int, int] | None = None,
) -> Export:
    """Write `model` to the file `out`. `int8` quantizes it, calibrated on the images below `calibrate`.

    `size` is a side, or a height and a width. It makes the input shape static, with a batch of one.
    """
    out = Path(out)
    if out.suffix != ".onnx" or out.is_dir():
        raise UsageError(f"--out must name a file that ends in .onnx, not {out}")
    require_writable(out)
    if int8 != (calibrate is not None):
        raise UsageError("--int8 and --calibrate DIR go together: int8 needs images like those that it will see")
    stored = _convert_to_rgb(open_model(model))
    static_shape = None if size is None else _validate_static_shape(stored, size)
    if static_shape:
        stored = replace(stored, spec=stored.require_spec().with_static_shape(*static_shape))
    evaluation_images = _find_evaluation_images(Path(calibrate), stored.require_spec()) if calibrate is not None else []
    calibration, checked = _choose_images(Path(calibrate), evaluation_images) if calibrate is not None else ([], [])
    tiling = stored.require_spec().tiling
    inference_model = load_inference_model(stored, size=tiling.size if tiling else None, device="cpu")
    adapter: ExportAdapter = get_adapter_class(inference_model.spec.task, "export")(inference_model)

    def load_inputs(path: Path) -> tuple[Tensor, Any]:
        """For a model that predicts in tiles, use the central tile."""
        image = read_image(path, inference_model.spec.pixels)
        if tiling:
            side = min(*image.size, round(tiling.size / tiling.factor))
            left, top = ((length - side) // 2 for length in image.size)
            image = image.crop((left, top, left + side, top + side))
        return create_probe(inference_model, image, static_shape)

    exportable, outputs, contents = adapter.create_exportable()
    if sum(parameter.nbytes for parameter in exportable.parameters()) > _LARGEST_FILE:
        raise UsageError(f"{model} has more than the 2 GB of weights that one ONNX file can hold")

    rules: Rules = adapter.create_comparison_rules() or TensorRules(exportable, outputs)
    resizable = not (inference_model.has_fixed_size or static_shape)
    supports_batches = rules.supports_batches and not static_shape
    example = create_probe(inference_model, Image.new("RGB", (640, 480)), static_shape)[0]
    logger.info("Exporting %s.", contents)
    check = ExportCheck(rules, exportable, _fold_module(exportable, example, int8))
    graph = _trace_module(check.folded, example, outputs, resizable, supports_batches)
    probes = create_synthetic_probes(inference_model, supports_batches, static_shape)
    error, agreement = check.verify_graph(graph, probes)[0], None

    if int8:
        logger.info("Calibrating on %d images.", len(calibration))
        graph = quantize_model(graph, lambda: (load_inputs(path)[0] for path in calibration), rules.float_layers)
        probes = [load_inputs(path) for path in checked]
        if resizable:
            stretched = F.interpolate(probes[0][0], scale_factor=(1.25, 1.5))
            probes.append((stretched.repeat(3 if supports_batches else 1, 1, 1, 1), None))
        error, pairs = check.verify_graph(graph, probes, int8=True)
        agreement = rules.compute_agreement(pairs[: len(checked)])
    shapes = list(dict.fromkeys(tuple(image.shape) for image, _ in probes))
    result = Export(out, contents, shapes, error, len(checked), agreement, rules.unit)
    onnx.helper.set_model_props(graph, _create_metadata(adapter, contents))
    with write_atomically(out) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())
    if evaluation_images:
        logger.info("Scoring the model and the file on %d images.", len(evaluation_images))
        result.score_before, result.score_after = (
            evaluate(source, calibrate, device="cpu").metrics for source in (model, out)
        )
    return result


def _validate_static_shape(stored: StoredModel, size: int | Sequence[int]) -> Shape:
    spec = stored.require_buildable_spec()
    shape = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(shape) != 2:
        raise UsageError(f"size must be a side, or a height and a width, not {size!r}")
    for side in shape:
        get_adapter_class(spec.task, "processing").validate_input_size(side)
    if has_fixed_size(spec.architecture) and shape != (spec.size, spec.size):
        raise UsageError(f"{spec.architecture} has a fixed input size, so --size must be {spec.size}")
    return shape[0], shape[1]


def _convert_to_rgb(stored: StoredModel) -> StoredModel:
    """Return the same function for RGB input, by reversing the input channels of a BGR model's first convolution."""
    if not (spec := stored.require_spec()).is_bgr:
        return stored
    names: Any = timm.get_pretrained_cfg_value(spec.architecture, "first_conv")
    keys = [f"backbone.net.{name}.weight" for name in ([names] if isinstance(names, str) else names)]
    state_dict = stored.state_dict | {key: stored.state_dict[key].flip(1) for key in keys}
    statistics = {key: values[::-1] for key, values in spec.preprocessing.items() if key in ("mean", "std")}
    preprocessing = spec.preprocessing | statistics | {"bgr_to_rgb": True}
    return replace(stored, state_dict=state_dict, spec=replace(spec, preprocessing=preprocessing))


def _find_evaluation_images(directory: Path, spec: ModelSpec) -> list[Path]:
    """Return the images that `test` would use, or none if the directory has no labels for this model."""
    try:
        label_type = get_adapter_class(spec.task, "data").label_type
        data = read_evaluation_set(directory, label_type, spec.labels, spec.split, spec.pixels)
        data.refuse_problems()
    except UsageError:
        return []
    return [sample.path for sample in data.val] if spec.labels.names else []


def _choose_images(directory: Path, evaluation_images: list[Path]) -> tuple[list[Path], list[Path]]:
    """Images to calibrate on, and others to check the result on, from all over the directory.

    Images that are scored are left out, if there are others.
    """
    if not directory.is_dir() or len(files := list_input_paths(directory)) < 2:
        raise UsageError(f"--calibrate needs a directory with two or more images, and {directory} is not one")
    files = others if len(others := sorted(set(files) - set(evaluation_images))) > 1 else files
    files = random.Random(0).sample(files, min(len(files), _CALIBRATION_IMAGES + _CHECKED_IMAGES))
    for path in files:  # so that a damaged one is named before the slow steps
        read_image(path)
    checked = max(1, len(files) * _CHECKED_IMAGES // (_CALIBRATION_IMAGES + _CHECKED_IMAGES))
    return files[checked:], files[:checked]


def _fold_module(module: nn.Module, example: Tensor, int8: bool) -> nn.Module:
    folded = reparameterize_model(module).eval()
    replace_adaptive_pools(folded)
    select_attention_forms(folded, example, int8)
    return folded


def _trace_module(
    module: nn.Module, example: Tensor, outputs: list[str], resizable: bool, supports_batches: bool
) -> onnx.ModelProto:
    """PyTorch would take a batch of one, or a map that is one position high or wide, to be so for every input."""
    size = [max(side, 96) if resizable else side for side in example.shape[2:]]
    axes = ({0: "batch"} if supports_batches else {}) | ({2: "height", 3: "width"} if resizable else {})
    return to_onnx(module, example.new_zeros(2 if supports_batches else 1, 3, *size), axes, outputs)


def _create_metadata(adapter: ExportAdapter, contents: str) -> dict[str, str]:
    """JSON values. The normalization is for RGB pixels from 0 to 1, whatever the kind."""
    spec = adapter.model.spec
    values = {
        "kind": spec.kind,
        "architecture": spec.architecture,
        "contents": contents,
        "label_names": spec.labels.names,
        "label_values": spec.labels.values,
        "preprocessing": adapter.get_preprocessing(),
        "thresholds": spec.thresholds,
        "pixels": asdict(spec.pixels),
        "config": spec.without_image_hashes().to_json(),
        "sources": spec.origin.sources,
    }
    return {key: json.dumps(value) for key, value in values.items()}
