"""Whether a layer's parameters alone define its output, so that other code may read them instead of calling it."""

from typing import Any

from timm.layers import Mlp
from torch import nn

# torch.func substitutes tensors for parameters, and torch.export substitutes the last two types, which are private.
_PLAIN_TENSOR_TYPES = ("NoneType", "Parameter", "Tensor", "FakeTensor", "FunctionalTensor")


def is_plain(module: Any, *types: type) -> bool:
    """Whether calling `module` runs the `forward` of one of `types` on ordinary tensors, and nothing else.

    Adapters (LoRA), quantization, parametrizations and FSDP change a layer's type or the type of its weight. Pruning
    and observers add hooks, and offloading replaces `forward`. Child modules are not examined. Global hooks are
    ignored, because profilers and FLOP counters install them to measure the computation that normally runs.
    """
    if type(module) not in types or "forward" in module.__dict__:
        return False
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    return all(type(getattr(module, name)).__name__ in _PLAIN_TENSOR_TYPES for name in module._parameters)


def is_plain_linear(module: Any, bias: bool = True) -> bool:
    """Whether `module` is a plain `nn.Linear` that has a bias if and only if `bias` is set."""
    return is_plain(module, nn.Linear) and (module.bias is not None) == bias


def is_plain_gelu(module: Any) -> bool:
    return is_plain(module, nn.GELU) and module.approximate == "none"


def is_plain_batch_norm(module: Any) -> bool:
    """Whether `module` is a plain BatchNorm with affine parameters and running statistics."""
    # MMEngine substitutes subclasses that differ only in their check of the input's rank.
    if type(module).forward not in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward):
        return False
    if not is_plain(module, type(module)):
        return False
    return module.weight is not None and module.bias is not None and module.running_var is not None


def is_plain_mlp(mlp: Any) -> bool:
    """Whether `mlp` is timm's `Mlp` and computes fc2(GELU(fc1(x))), with no dropout or norm."""
    return (
        is_plain(mlp, Mlp)
        and is_plain_linear(mlp.fc1)
        and is_plain_linear(mlp.fc2)
        and is_plain_gelu(mlp.act)
        and is_plain(mlp.norm, nn.Identity)
        and all(is_plain(dropout, nn.Dropout) and dropout.p == 0 for dropout in (mlp.drop1, mlp.drop2))
    )
