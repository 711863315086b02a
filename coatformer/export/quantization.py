"""An ONNX graph in int8, calibrated on real inputs."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from torch import Tensor

from ..weights.onnx_network import INPUT_NAME
from .calibration import correct_biases, separate_concat_from_quantization, smooth_channels, split_biases
from .onnx_graph import suppress_library_output

_QUANTIZED_OPS = ["Conv", "Gemm", "MatMul"]
_SMOOTHED_WEIGHTS = re.compile(r"\.(w1|w2|downsample\.weight)$|stem\.second\.weight$")  # in a folded CoAtFormer
_TENSORRT_OPTIONS = {"ActivationSymmetric": True, "QuantizeBias": False}  # TensorRT takes no zero points, and no int32


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        self.inputs = iter(inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({INPUT_NAME: image.numpy()} for image in self.inputs), None)


def quantize_model(
    model: onnx.ModelProto, inputs: Callable[[], Iterable[Tensor]], float_layers: Sequence[str]
) -> onnx.ModelProto:
    """Return `model` in QDQ form, calibrated on `inputs()`. The argument is modified too.

    Matmuls output float32, so the residual stream, the GELUs and the attention's statistics are not quantized.
    """
    layers = _select_layers(model.graph, float_layers)
    names = {node.name for node in layers}
    weights = smooth_channels(model, inputs(), _get_max_range_ratios(model.graph, layers))
    split_biases(model, names)
    with tempfile.TemporaryDirectory() as directory, suppress_library_output():
        source, target = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, source)
        quantize_static(
            source,
            target,
            _CalibrationReader(inputs()),
            op_types_to_quantize=_QUANTIZED_OPS,
            nodes_to_quantize=sorted(names),
            activation_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # weights of 7 bits: without VNNI, x86 sums pairs of products in 16 bits, and saturates
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"], **_TENSORRT_OPTIONS},
        )
        model = onnx.load(target)
    separate_concat_from_quantization(model)
    correct_biases(model, inputs(), weights)
    return model


def _get_max_range_ratios(graph: onnx.GraphProto, layers: list[onnx.NodeProto]) -> dict[str, float]:
    """For the layers to smooth. The last stage's hidden units are class-specific, and calibration may miss them."""
    consumer_counts = Counter(name for node in graph.node for name in node.input)  # the exporter merges equal tensors
    return {
        node.name: 4 if re.search(r"stages\.3\..*\.w2$", node.input[1]) else 32
        for node in layers
        if _SMOOTHED_WEIGHTS.search(node.input[1]) and [consumer_counts[name] for name in node.input[1:]] == [1, 1]
    }


def _select_layers(graph: onnx.GraphProto, float_layers: Sequence[str]) -> list[onnx.NodeProto]:
    """Select the layers that apply weights at every position, except those most sensitive to quantization.

    Those are the first, the last, `float_layers`, and the blocks' depthwise convolutions.
    """
    weights = {tensor.name for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}

    def is_quantizable(node: onnx.NodeProto) -> bool:
        if node.op_type not in _QUANTIZED_OPS or node.input[1] not in weights:
            return False
        if node.input[1].endswith(".mixer.weight"):
            return False
        return node.op_type != "MatMul" or not any(0 < axis.dim_value <= 3 for axis in shapes.get(node.input[0], ()))

    inner_layers = [node for node in graph.node if is_quantizable(node)][1:-1]
    return [node for node in inner_layers if not set(node.input[1].split(".")) & set(float_layers)]
