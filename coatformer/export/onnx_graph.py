"""Exporting a PyTorch module as an ONNX graph."""

import contextlib
import io
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import torch
from onnxscript import opset20
from torch import Tensor, nn

from ..errors import UsageError
from ..models.attention import should_use_one_matrix
from ..models.folded import FoldedAttention
from ..tasks.detection import suppression  # noqa: F401 (registers torch.ops.coatformer.nms)
from ..weights.onnx_network import INPUT_NAME

OPSET = opset20.version


def select_attention_forms(module: nn.Module, example: Tensor, for_int8: bool = False) -> None:
    """Fix each attention to the form that is cheaper at the example's size. Both are correct at every size.

    int8 takes the form with constant matrices, because only those can be quantized.
    """

    def select_form(attention: FoldedAttention, inputs: tuple[Tensor]) -> None:
        _, channels, height, width = inputs[0].shape
        attention.one_matrix = not for_int8 and should_use_one_matrix(height * width, channels)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for submodule in module.modules():
            if isinstance(submodule, FoldedAttention):
                hooks.enter_context(submodule.register_forward_pre_hook(select_form))
        module(example)


def to_onnx(
    module: nn.Module, example: Tensor, dynamic_axes: dict[int, str], outputs: Sequence[str] | None = None
) -> onnx.ModelProto:
    """`dynamic_axes` names the axes of the input whose length may differ from the example's."""
    try:
        with suppress_library_output():
            program = torch.onnx.export(
                module,
                (example,),
                dynamo=True,
                opset_version=OPSET,
                custom_translation_table={
                    torch.ops.coatformer.nms.default: _translate_nms,
                    torch.sym_float: _translate_sym_float,
                },
                dynamic_shapes=(dynamic_axes,) if dynamic_axes else None,
                input_names=[INPUT_NAME],
                output_names=outputs,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"PyTorch cannot write this network as ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")  # stack traces, with local file paths
    return model


def _translate_sym_float(value: Any) -> Any:
    """PyTorch 2.7 has no translation of its own."""
    return opset20.Cast(value, to=onnx.TensorProto.FLOAT)


def _translate_nms(boxes: Any, scores: Any, threshold: Any, iou: float, max_boxes: int) -> Any:
    """ONNX's operator takes a batch and classes, and gives rows of (image, class, box)."""
    op: Any = opset20  # its annotations omit the Python scalars that it accepts
    # `iou` is a scalar, or else the exporter would merge it with an equal threshold, which the check overrides.
    nms_inputs = op.Constant(value_ints=[max_boxes]), op.Constant(value_float=iou), threshold
    rows = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1]), *nms_inputs)
    return op.Gather(rows, 2, axis=1)


@contextlib.contextmanager
def suppress_library_output() -> Iterator[None]:
    """The exporter and the quantizer print and log diagnostics that are meant for their developers."""
    disabled_level, null_handler = logging.root.manager.disable, logging.NullHandler()
    logging.root.addHandler(null_handler)  # or else their logging.warning() would configure the caller's logging
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
        logging.root.removeHandler(null_handler)
