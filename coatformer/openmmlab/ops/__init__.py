"""A replacement for `mmcv._ext`, mmcv's compiled extension, on torchvision's kernels and plain PyTorch.

Each op has the name and the arguments with which mmcv's Python wrapper calls it. Most return nothing, and fill tensors
that the wrapper has allocated. All compute in at least fp32.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any, NoReturn

import mmcv

from . import attention, convolution, focal_loss, nms, roi_align

_MODULE_NAME = "mmcv._ext"
_OPS: list[Callable[..., Any]] = [
    attention.ms_deform_attn_forward,
    attention.ms_deform_attn_backward,
    convolution.deform_conv_forward,
    convolution.deform_conv_backward_input,
    convolution.deform_conv_backward_parameters,
    convolution.modulated_deform_conv_forward,
    convolution.modulated_deform_conv_backward,
    convolution.masked_im2col_forward,
    convolution.masked_col2im_forward,
    focal_loss.sigmoid_focal_loss_forward,
    focal_loss.sigmoid_focal_loss_backward,
    nms.nms,
    nms.softnms,
    roi_align.roi_align_forward,
    roi_align.roi_align_backward,
]


def install_extension() -> None:
    """Provide `mmcv._ext`, unless a compiled mmcv already does."""
    if find_spec(_MODULE_NAME) is None:
        extension = module_from_spec(ModuleSpec(_MODULE_NAME, None))
        vars(extension).update({op.__name__: op for op in _OPS}, __getattr__=_create_op_stub)
        sys.modules[_MODULE_NAME] = mmcv._ext = extension


def _create_op_stub(name: str) -> Callable[..., NoReturn]:
    """mmcv checks at import that every op exists, so an unimplemented op must raise only when it is called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_not_implemented(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the op {name} needs the compiled mmcv. docs/openmmlab.md lists those that do not.")

    return raise_not_implemented
