"""Any timm model on the kernels of our folded blocks, which leaves only the architectures to differ."""

from typing import Any

from timm.layers import GELU, Mlp
from torch import Tensor, nn

from ..models.folded import fold_convolution
from ..models.kernels import apply_linear


class _Linear(nn.Module):
    def __init__(self, linear: Any, gelu: bool = False) -> None:
        super().__init__()
        self.matrix, self.bias, self.gelu = nn.Parameter(linear.weight.T.contiguous(), False), linear.bias, gelu

    @property
    def weight(self) -> Tensor:
        return self.matrix.T

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x.reshape(-1, x.shape[-1]), self.matrix, self.bias, self.gelu).view(*x.shape[:-1], -1)


def convert_to_folded_kernels(network: nn.Module) -> nn.Module:
    """Linear layers and convolutions get packed weights, and an MLP's GELU is fused. Shortcuts stay separate."""
    for mlp in network.modules():
        if type(mlp) is Mlp and type(mlp.fc1) is nn.Linear and _is_exact_gelu(mlp.act):
            mlp.add_module("fc1", _Linear(mlp.fc1, gelu=True))
            mlp.act = nn.Identity()
    for name, module in list(network.named_modules()):
        if type(module) is nn.Linear:
            network.set_submodule(name, _Linear(module))
        elif type(module) is nn.Conv2d:
            network.set_submodule(name, fold_convolution(module))
    return network.eval()


def _is_exact_gelu(act: nn.Module) -> bool:
    return isinstance(act, GELU | nn.GELU) and getattr(act, "approximate", "none") == "none"
