"""Multi-scale deformable attention (Zhu et al. 2021). mmcv calls this op on a GPU, and a PyTorch form on a CPU."""

from torch import Tensor

from .gradients import fill_gradients, upcast_to_fp32


def ms_deform_attn_forward(
    values: Tensor, shapes: Tensor, _level_start_indices: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    return _compute_attention(shapes, values, locations, weights).to(values.dtype)


def ms_deform_attn_backward(
    values: Tensor,
    shapes: Tensor,
    _level_start_indices: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *gradients: Tensor,
    im2col_step: int,
) -> None:
    fill_gradients(
        gradients, lambda *inputs: _compute_attention(shapes, *inputs), [values, locations, weights], grad_output
    )


def _compute_attention(shapes: Tensor, *inputs: Tensor) -> Tensor:
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch  # mmcv.ops imports these ops

    values, locations, weights = map(upcast_to_fp32, inputs)
    return multi_scale_deformable_attn_pytorch(values, shapes.tolist(), locations, weights)
