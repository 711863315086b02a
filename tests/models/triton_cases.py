"""Folded modules of every width, and their Triton kernels' errors against float64.

As a script it prints the errors in Triton's interpreter, which must be enabled before Triton is imported.
"""

import copy
import json

import torch
from timm.layers import Mlp
from torch import nn

from coatformer.models import VARIANTS, CompositeAttention, triton_launch
from coatformer.models.folded import FoldedAttention, FoldedConv, FoldedFeedForward

WIDTHS = sorted({variant["width"] * 2**stage for variant in VARIANTS.values() for stage in range(4)})
CASES = [
    *((kind, width) for kind in ("encoder", "attention") for width in WIDTHS),
    *(("downsample", width) for width in WIDTHS if width <= 512),
    *(("stem", width) for width in (1, 3, 16, 48)),
    *((kind, 40) for kind in ("encoder", "mlp", "attention", "unbounded_attention")),
]


@torch.no_grad()
def create_module(kind, width):
    if kind in ("stem", "downsample"):
        return FoldedConv(nn.Conv2d(width, 136 if width < 100 else 24, 3, 2, 1), gelu=kind == "stem")
    norm, scale = nn.BatchNorm2d(width), torch.rand(width) + 1
    norm.weight.normal_()
    norm.bias.normal_()
    if kind in ("encoder", "mlp"):
        mixer = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False) if kind == "encoder" else None
        return FoldedFeedForward(mixer, norm, Mlp(width, 3 * width if width < 100 else 144), scale)
    attention = CompositeAttention(width)
    attention.norm = norm
    attention.esa.bound.uniform_(0, 2 if kind == "attention" else 0)
    for parameter in (attention.esa.global_token, attention.dca.w2.weight, attention.esa.key.weight):
        parameter.mul_(4)  # so that the softmax, the gate and the context all matter
    return FoldedAttention(attention, scale)


def run_kernels(module, x, is_large):
    """Unlike `module(x)`, this never falls back to PyTorch."""
    if mixer := getattr(module, "mixer", None):
        mixer.forward = lambda x: run_kernels(mixer, x, is_large)
    return triton_launch.select_launcher(module, x)._replace(is_large=is_large).run(module, x, x.dtype)


@torch.no_grad()
def measure_errors(kind, width, size, is_large, dtype=torch.float16, device="cpu"):
    """The errors of the kernels and of PyTorch in `dtype`, relative to the residual branch's output."""
    torch.manual_seed(width)
    module = create_module(kind, width).to(device, dtype)
    x = torch.randn(size[0], width, *size[1:]).to(device, dtype)
    expected = copy.deepcopy(module).double().compute_output(x.double())
    scale = (expected if isinstance(module, FoldedConv) else expected - x).norm()
    outputs = [run_kernels(copy.deepcopy(module), x, is_large), *[module.compute_output(x)] * (device == "cuda")]
    return [float((y - expected).norm() / scale) for y in outputs]


def list_sizes(width):
    """Batch size, height and width. Tiles straddle rows and images, and the last tile is partly empty."""
    return [(2, 9, 15), (3, 1, 1), (2, 8, 3)] if width in (3, 40) else [(2 if width <= 256 else 1, 3, 5)]


if __name__ == "__main__":
    errors = {
        f"{kind}-{width}": [measure_errors(kind, width, size, width % 3 > 0)[0] for size in list_sizes(width)]
        for kind, width in CASES
    }
    print(json.dumps(errors))
