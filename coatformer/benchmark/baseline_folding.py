"""Folding any timm model as far as we fold our own, so that the benchmark is fair."""

import contextlib
import copy
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from timm.models.convnext import ConvNeXtBlock
from timm.utils import reparameterize_model
from torch import Tensor, nn

from ..weights.network import has_fixed_size


def fold_network(network: nn.Module, x: Tensor) -> nn.Module:
    """timm's own folding, and then what it leaves: BatchNorms after convolutions, and ConvNeXt's layer scales."""
    network = reparameterize_model(network, inplace=True).requires_grad_(False)
    for block in network.modules():
        if isinstance(block, ConvNeXtBlock) and block.gamma is not None:
            for tensor in block.mlp.fc2.parameters():
                tensor.transpose(0, -1).mul_(block.gamma)
            block.gamma = None
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    probe = x if has_fixed_size(network.pretrained_cfg["architecture"]) else x[..., :224, :224]  # type: ignore[index,arg-type]
    if not (pairs := _find_conv_norm_pairs(network, probe)):
        return network
    fused: Any = copy.deepcopy(network)
    for conv, name in pairs:
        norm = fused.get_submodule(name)
        fused.set_submodule(conv, nn.utils.fuse_conv_bn_eval(fused.get_submodule(conv), norm))
        fused.set_submodule(name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
    # A convolution whose output has a second reader cannot absorb its norm.
    return fused if torch.allclose(fused(probe), network(probe), rtol=1e-3, atol=1e-4) else network


def _find_conv_norm_pairs(network: nn.Module, x: Tensor) -> list[tuple[str, str]]:
    names = {module: name for name, module in network.named_modules()}
    calls: list[tuple[nn.Module, Tensor]] = []
    pairs = []

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            calls[:] = [(module, output)]
        elif isinstance(module, nn.BatchNorm2d) and calls and calls[0][1] is inputs[0]:
            pairs.append((names[calls[0][0]], names[module]))

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(record_call))
        network(x)
    return pairs
