"""The convolutional and feed-forward parts of the network (section 3.2 of the paper).

Inputs and outputs are (b, c, h, w). Memory is channels-last, so the permutations are free and a 1×1 convolution is a
matmul. `timm.utils.reparameterize_model` replaces a module with what its `fuse` returns. Only plain layers are folded
(see `is_plain`): a layer that was wrapped, hooked or replaced stays, and is called as before.
"""

from collections import OrderedDict
from typing import Any

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn

from .attention import CompositeAttention
from .folded import FoldedAttention, FoldedFeedForward, fold_batch_norms, fold_convolution
from .plain import is_plain, is_plain_batch_norm, is_plain_mlp
from .recompute import run_mlp_with_recomputation, should_recompute_activation

EXPANSION = 3
LAYER_SCALE = 0.1


class ConvNorm(nn.Sequential):
    """A convolution and BN: (b, c, h, w) → (b, c', ⌈h / stride⌉, ⌈w / stride⌉)."""

    def __init__(
        self, in_dim: int, dim: int, kernel: int, stride: int = 1, groups: int = 1, **factory_kwargs: Any
    ) -> None:
        conv = nn.Conv2d(in_dim, dim, kernel, stride, kernel // 2, groups=groups, bias=False, **factory_kwargs)
        super().__init__(OrderedDict(conv=conv, norm=nn.BatchNorm2d(dim, **factory_kwargs)))

    def fuse(self, gelu: bool = False) -> nn.Module:
        """`gelu` appends that activation, and requires `is_foldable(self)`."""
        return fold_convolution(nn.utils.fuse_conv_bn_eval(*self.eval()), gelu) if is_foldable(self) else self


class FeedForward(nn.Module):
    """BN, 1×1 (c → expansion · c), GELU, 1×1."""

    def __init__(self, dim: int, expansion: int, mlp: type[Mlp] = Mlp, **factory_kwargs: Any) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(dim, **factory_kwargs)
        self.mlp = mlp(dim, expansion * dim, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        z = self.norm(x).permute(0, 2, 3, 1)
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips this block only if the test stands alone)
            if should_recompute_activation(self.mlp, z):
                return run_mlp_with_recomputation(self.mlp, z).permute(0, 3, 1, 2)
        return self.mlp(z).permute(0, 3, 1, 2)


class ConvEncoder(nn.Module):
    """Depthwise 3×3, BN, 1×1 (c → expansion · c), GELU, 1×1."""

    def __init__(self, dim: int, expansion: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(dim, dim, 3, padding=1, groups=dim, bias=False, **factory_kwargs)
        self.pointwise = FeedForward(dim, expansion, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))


class Residual(nn.Module):
    """x + drop_path(scale * branch(x)), with one learned scale per channel."""

    def __init__(self, branch: nn.Module, dim: int, drop_path: float, **factory_kwargs: Any) -> None:
        super().__init__()
        self.branch = branch
        self.scale = nn.Parameter(torch.empty(dim, **factory_kwargs))
        self.drop_path = DropPath(drop_path)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.scale, LAYER_SCALE)

    def forward(self, x: Tensor) -> Tensor:
        # Dropping the scale drops the branch, and saves a pass over the feature map.
        scale = self.drop_path(self.scale.to(x.dtype).view(1, -1, 1, 1).expand(x.shape[0], -1, 1, 1))
        if self.training:  # `addcmul` needs one operation fewer here, and two more in the backward pass
            return x + self.branch(x) * scale
        return torch.addcmul(x, self.branch(x), scale)

    def fuse(self) -> nn.Module:
        branch: Any = self.branch
        if not is_foldable(self):
            return fold_batch_norms(self)
        # The products of the weights keep the weights' dtype. The meta device has no autocast.
        with torch.autocast("cpu" if self.scale.is_meta else self.scale.device.type, enabled=False):
            if isinstance(branch, CompositeAttention):
                return FoldedAttention(branch, self.scale)
            mixer, ffn = (branch.depthwise, branch.pointwise) if isinstance(branch, ConvEncoder) else (None, branch)
            return FoldedFeedForward(mixer, ffn.norm, ffn.mlp, self.scale)


def is_foldable(module: Any) -> bool:
    """Whether `module` has a folded form, and it and all its descendants are plain."""
    if is_plain(module, Residual):
        drop_path = module.drop_path
        is_identity = isinstance(drop_path, DropPath | nn.Identity) and is_plain(drop_path, type(drop_path))
        has_folded_form = isinstance(module.branch, CompositeAttention | ConvEncoder | FeedForward)
        return is_identity and has_folded_form and is_foldable(module.branch)
    if is_plain(module, CompositeAttention):
        return is_plain_batch_norm(module.norm) and module.has_plain_layers()
    if is_plain(module, ConvEncoder):
        ffn = module.pointwise
        return is_plain(module.depthwise, nn.Conv2d) and isinstance(ffn, FeedForward) and is_foldable(ffn)
    if is_plain(module, FeedForward):
        return is_plain_batch_norm(module.norm) and is_plain_mlp(module.mlp)
    if is_plain(module, ConvNorm):
        return len(module) == 2 and is_plain(module.conv, nn.Conv2d) and is_plain_batch_norm(module.norm)
    return False
