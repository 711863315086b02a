"""Changes to an ONNX graph's layers, before and after quantization, that make int8 faster and more accurate."""

import copy
from collections.abc import Callable, Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from ..runtime.onnx_session import open_session
from ..weights.onnx_network import INPUT_NAME

Nodes = list[onnx.NodeProto]


def smooth_channels(
    model: onnx.ModelProto, inputs: Iterable[Tensor], max_range_ratios: dict[str, float]
) -> dict[str, np.ndarray]:
    """Equalize channels that share a quantization scale (SmoothQuant, Xiao et al. 2023). Return the Gemms' weights.

    An input channel is divided by √(its range ÷ its weights' norm), and a convolution's output channel by √(its range).
    A channel may be inactive on `inputs` only, so ranges are clipped to the largest ÷ the layer's `max_range_ratios`.
    """
    layers = [node for node in model.graph.node if node.name in max_range_ratios]
    axes = {node.input[0]: [0] for node in layers}
    axes |= {name: [0, 2, 3] for node in layers if node.op_type == "Conv" for name in (node.input[0], node.output[0])}
    maxima = _collect_statistics(model, inputs, axes, ("Abs", "ReduceMax"))
    ranges = {name: rows.max(0) for name, rows in maxima.items()}
    initializers, weights = {tensor.name: tensor for tensor in model.graph.initializer}, {}

    def make_mul_node(source: str, factors: np.ndarray, target: str) -> onnx.NodeProto:
        model.graph.initializer.append(numpy_helper.from_array(factors, f"{target}.factors"))
        return helper.make_node("Mul", [source, f"{target}.factors"], [target], name=f"{target}.mul")

    layer_inputs = {node.input[0] for node in layers}
    transposes = {n.output[0]: n for n in model.graph.node if n.op_type == "Transpose" and n.output[0] in layer_inputs}

    def scale_input(source: str, factors: np.ndarray, target: str) -> Nodes:
        """OpenVINO gives wrong results for Transpose → Mul → QuantizeLinear, so the Mul precedes a Transpose."""
        if source not in transposes:
            return [make_mul_node(source, factors, target)]
        permutation = list(transposes[source].attribute[0].ints)
        factors = factors.reshape((1,) * (len(permutation) - factors.ndim) + factors.shape)
        factors, scaled = factors.transpose(np.argsort(permutation)), f"{target}.scaled"
        return [
            make_mul_node(transposes[source].input[0], factors, scaled),
            helper.make_node("Transpose", [scaled], [target], name=f"{target}.transpose", perm=permutation),
        ]

    def smooth_layer(node: onnx.NodeProto) -> Nodes:
        if node.name not in max_range_ratios:
            return [node]
        weight, bias = (numpy_helper.to_array(initializers[name]) for name in node.input[1:])
        norms = np.linalg.norm(
            weight if weight.ndim == 2 else weight.swapaxes(0, 1).reshape(weight.shape[1], -1), axis=1
        )
        divisor = np.sqrt(_clip_range(ranges[node.input[0]], max_range_ratios[node.name]) / _clip_range(norms, 1e4))
        source, node.input[0] = node.input[0], f"{node.name}.smoothed"
        if node.op_type == "Gemm":
            weight = weights[node.name] = weight * divisor[:, None]
            nodes = [*scale_input(source, 1 / divisor, node.input[0]), node]
        else:
            divisor = divisor[:, None, None]
            gain = np.sqrt(_clip_range(ranges[node.output[0]], max_range_ratios[node.name]))
            weight, bias = weight * divisor / gain[:, None, None, None], bias / gain
            target, node.output[0] = node.output[0], f"{node.name}.output"
            nodes = [
                *scale_input(source, 1 / divisor, node.input[0]),
                node,
                make_mul_node(node.output[0], gain[:, None, None], target),
            ]
        for name, value in zip(node.input[1:], (weight, bias), strict=True):
            initializers[name].CopyFrom(numpy_helper.from_array(value, name))
        return nodes

    _replace_nodes(model, smooth_layer)
    unused = transposes.keys() - {name for node in model.graph.node for name in node.input}
    unused -= {value.name for value in model.graph.output}
    _replace_nodes(model, lambda node: [] if node.output[0] in unused else [node])
    return weights


def _clip_range(values: np.ndarray, max_ratio: float) -> np.ndarray:
    return values.clip(max(values.max() / max_ratio, 1e-12))


def split_biases(model: onnx.ModelProto, layers: set[str]) -> None:
    """ONNX Runtime would run a Gemm that has a float bias in float32, and dequantize its weights on every call."""
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.value_info}

    def split_bias(node: onnx.NodeProto) -> Nodes:
        if node.name in layers and node.op_type == "MatMul" and ranks.get(node.input[0]) == 2:
            node.op_type = "Gemm"  # which, unlike a MatMul, it does not fuse with a following Add
        if node.name not in layers or node.op_type != "Gemm" or len(node.input) < 3:
            return [node]
        output, node.output[0] = node.output[0], f"{node.name}.output"
        return [node, helper.make_node("Add", [node.output[0], node.input.pop()], [output], name=f"{node.name}.add")]

    _replace_nodes(model, split_bias)


def separate_concat_from_quantization(model: onnx.ModelProto) -> None:
    """Insert a no-op Max between each Concat and its QuantizeLinear.

    OpenVINO otherwise quantizes the Concat's inputs one by one, and UperNet's logits get an error of 10 to 20%.
    """
    concat_outputs = {node.output[0] for node in model.graph.node if node.op_type == "Concat"}

    def insert_max(node: onnx.NodeProto) -> Nodes:
        if node.op_type != "QuantizeLinear" or node.input[0] not in concat_outputs:
            return [node]
        source, node.input[0], lower_bound = node.input[0], f"{node.name}.input", f"{node.name}.lower_bound"
        model.graph.initializer.append(numpy_helper.from_array(np.array(np.finfo(np.float32).min), lower_bound))
        return [helper.make_node("Max", [source, lower_bound], [node.input[0]], name=f"{node.name}.max"), node]

    _replace_nodes(model, insert_max)


def correct_biases(model: onnx.ModelProto, inputs: Iterable[Tensor], weights: dict[str, np.ndarray]) -> None:
    """Subtract each smoothed layer's mean error from its bias. A GELU's many small negative values round to zero."""
    axes = {f"{layer}.{suffix}": [0] for layer in weights for suffix in ("smoothed", "output")}
    image_means = _collect_statistics(model, inputs, axes, ("Identity", "ReduceMean"))
    means = {name: rows.mean(0) for name, rows in image_means.items()}
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Add" and (layer := node.name.removesuffix(".add")) in weights:
            error = means[f"{layer}.output"] - means[f"{layer}.smoothed"] @ weights[layer]
            bias = initializers[node.input[1]]
            bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) - error, bias.name))


def _collect_statistics(
    model: onnx.ModelProto, inputs: Iterable[Tensor], axes: dict[str, list[int]], operators: tuple[str, str]
) -> dict[str, np.ndarray]:
    """Map each tensor in `axes` by the first operator, and reduce it by the second, to (inputs, channels)."""
    if not axes:
        return {}
    probe = copy.deepcopy(model)

    def add_statistic_output(node: onnx.NodeProto) -> Nodes:
        if (name := node.output[0]) not in axes:
            return [node]
        probe.graph.output.append(helper.make_tensor_value_info(f"{name}.row", onnx.TensorProto.FLOAT, [None]))
        probe.graph.initializer.append(numpy_helper.from_array(np.array(axes[name], np.int64), f"{name}.axes"))
        reduction = helper.make_node(operators[1], [f"{name}.mapped", f"{name}.axes"], [f"{name}.row"], keepdims=0)
        return [node, helper.make_node(operators[0], [name], [f"{name}.mapped"]), reduction]

    _replace_nodes(probe, add_statistic_output)
    session = open_session(probe.SerializeToString())
    outputs = [session.run([f"{name}.row" for name in axes], {INPUT_NAME: image.numpy()}) for image in inputs]
    return dict(zip(axes, map(np.stack, zip(*outputs, strict=True)), strict=True))


def _replace_nodes(model: onnx.ModelProto, replacement: Callable[[onnx.NodeProto], Nodes]) -> None:
    nodes = [new for node in model.graph.node for new in replacement(node)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
