"""Any model, optimized, as a step that the benchmark can time."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..engine.devices import get_amp_dtype
from ..errors import UsageError
from ..export.onnx_graph import select_attention_forms, to_onnx
from ..models.compilation import compile_blocks
from ..runtime.onnx_session import open_session
from ..weights.network import create_network, has_fixed_size
from ..weights.store import open_model
from .baseline_folding import fold_network
from .baseline_kernels import convert_to_folded_kernels

Step = Callable[[], object]


@dataclass
class TimedModel:
    """A timm network by its name and arguments, or an ONNX file. Weights do not change the time, so they are random."""

    name: str
    architecture: str | None
    arguments: dict[str, Any]
    same_kernels: bool = False

    @classmethod
    def from_name(cls, model: str) -> "TimedModel":
        if model.endswith(".onnx"):
            if not Path(model).is_file():
                raise UsageError(f"{model} does not exist")
            return cls(model, None, {})
        if ":" in model or "/" in model or model.endswith((".pth", ".safetensors")) or Path(model).exists():
            spec = open_model(model).require_rgb_spec()
            classes = len(spec.labels.names) if spec.is_timm else 0
            arguments = {key: value for key, value in spec.model_args.items() if key not in ("img_size", "out_indices")}
            return cls(
                model if spec.is_timm else f"{model} (backbone)",
                spec.architecture,
                arguments | {"num_classes": classes},
            )
        if not timm.is_model(model):
            create_network(model)  # for its message, with similar names
        return cls(model, model, {})

    def build_network(self, x: Tensor, train: bool) -> nn.Module:
        assert self.architecture
        sized = {"img_size": tuple(x.shape[2:])} if has_fixed_size(self.architecture) else {}
        network = create_network(self.architecture, **self.arguments, **sized).train(train)
        if not train:
            network = fold_network(network, x[:1].cpu())
            network = convert_to_folded_kernels(network) if self.same_kernels else network
        return network.to(x.device).to(memory_format=torch.channels_last)


def count_macs(network: nn.Module, x: Tensor) -> float:
    """Of the matmuls and convolutions in a forward pass, for each image of the batch `x`."""
    shapes_only = copy.deepcopy(network).to("meta").requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # fused attention is not counted
        shapes_only(x.to("meta"))
    return counter.get_total_flops() / 2 / len(x)


def create_torch_step(network: Any, x: Tensor, compiled: bool, amp: bool) -> Step:
    """Inference, or for a network in training mode the forward and backward passes and an AdamW step."""
    x = x.contiguous(memory_format=torch.channels_last)
    dtype = getattr(torch, get_amp_dtype(x.device.type)) if amp else None
    if network.training:
        return _create_training_step(compile_blocks(network) if compiled else network, x, dtype)
    if x.is_cuda and dtype:  # as in deployment. Autocast would cast every weight in every call.
        network, x, dtype = network.to(dtype), x.to(dtype), None
    forward = torch.compile(network, dynamic=False) if compiled else network
    run_step = torch.no_grad()(torch.autocast(x.device.type, dtype, enabled=bool(dtype))(lambda: forward(x)))
    if compiled:
        with torch._inductor.config.patch(freezing=True):  # as one of compile's options, it comes too late to act
            run_step()
    return run_step if compiled else torch.inference_mode()(run_step)


def _create_training_step(network: nn.Module, x: Tensor, dtype: torch.dtype | None) -> Step:
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-6, fused=True)

    def run_step() -> None:
        with torch.autocast(x.device.type, dtype, enabled=bool(dtype)):
            loss = network(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def capture_cuda_graph(step: Step) -> Step:
    step()  # the first call compiles and selects kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay_graph(_step: Step = step) -> None:  # the graph reads the tensors that `step` keeps alive
        graph.replay()

    return replay_graph


def create_onnx_step(source: nn.Module | Path, x: Tensor) -> Step:
    """A network is moved to the CPU and exported at the shape of `x`. Input and output pass through its memory."""
    device, pixels = x.device.type, x.cpu()
    if isinstance(source, Path):
        session = open_session(source, device)
    else:
        select_attention_forms(source.cpu(), pixels[:1])
        session = open_session(to_onnx(source, pixels, {}).SerializeToString(), device)
    feed = {session.get_inputs()[0].name: pixels.numpy()}
    return lambda: session.run(None, feed)
