"""RoIAlign with average pooling (He et al. 2017).

torchvision's CPU kernel iterates over the samples once per channel. For feature maps of many channels, the pooling is
therefore written as one sparse matrix, from positions to bins, and its transpose gives the gradient.
"""

from typing import Any

import numpy as np
import torch
import torchvision  # noqa: F401 (registers torch.ops.torchvision)
from scipy.sparse import csr_array
from torch import Tensor

from ...models.kernels import is_tracing_or_compiling
from .gradients import upcast_to_fp32

_AVERAGE = 1  # mmcv's code for pool_mode="avg"
_MIN_SPARSE_CHANNELS = 16


def roi_align_forward(
    features: Tensor, rois: Tensor, output: Tensor, _argmax_y: Tensor, _argmax_x: Tensor, **options: Any
) -> None:
    features = upcast_to_fp32(features)
    if _should_use_sparse_matmul(features, rois):
        _apply_sparse_matrix(_build_pooling_matrix(rois.to(features.dtype), features.shape, options), features, output)
    else:
        arguments = (*_get_geometry(options), *_get_sampling_options(options))
        output.copy_(torch.ops.torchvision.roi_align(features, rois.to(features.dtype), *arguments))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, _argmax_y: Tensor, _argmax_x: Tensor, grad_input: Tensor, **options: Any
) -> None:
    """torchvision's private kernel, because autograd would add a forward pass to every step of a Mask R-CNN."""
    grad = upcast_to_fp32(grad_output)
    if _should_use_sparse_matmul(grad, rois):
        _apply_sparse_matrix(_build_pooling_matrix(rois.to(grad.dtype), grad_input.shape, options).T, grad, grad_input)
    else:
        arguments = (*_get_geometry(options), *grad_input.shape, *_get_sampling_options(options))
        grad_input.copy_(torch.ops.torchvision._roi_align_backward(grad, rois.to(grad.dtype), *arguments))


def _should_use_sparse_matmul(features: Tensor, rois: Tensor) -> bool:
    is_eager_cpu = features.is_cpu and not is_tracing_or_compiling()
    return is_eager_cpu and features.shape[1] >= _MIN_SPARSE_CHANNELS and len(rois) > 0 and bool(rois.isfinite().all())


def _apply_sparse_matrix(matrix: Any, features: Tensor, out: Tensor) -> None:
    rows = features.detach().movedim(1, -1).reshape(-1, features.shape[1]).numpy()
    out.copy_(torch.from_numpy(matrix @ rows).view(len(out), *out.shape[2:], -1).movedim(-1, 1))


def _build_pooling_matrix(rois: Tensor, shape: torch.Size, options: dict[str, Any]) -> csr_array:
    """(rois · bins, images · positions). A bin's weights are the outer product of those along the two axes."""
    (batch_size, _, height, width), (scale, bin_rows, bin_columns) = shape, _get_geometry(options)
    image_indices, boxes = rois[:, 0].long().numpy(), (rois.detach()[:, 1:] * scale - 0.5 * options["aligned"]).numpy()
    if image_indices.min() < 0 or image_indices.max() >= batch_size:
        raise IndexError(f"a RoI's image index is out of range for a batch of size {batch_size}")
    ys = _build_axis_weights(boxes[:, 1::2], bin_rows, height, options)
    xs = _build_axis_weights(boxes[:, ::2], bin_columns, width, options)
    roi, y, x = np.indices((len(rois), bin_rows, bin_columns)).reshape(3, -1)
    ys, x_rows = ys[roi * bin_rows + y], roi * bin_columns + x
    rows_in_bin = np.diff(ys.indptr)
    xs = xs[x_rows.repeat(rows_in_bin)]  # once for each row of the feature map that a bin reads
    row_starts, lengths = (image_indices[roi].repeat(rows_in_bin) * height + ys.indices) * width, np.diff(xs.indptr)
    csr_components = xs.data * ys.data.repeat(lengths), xs.indices + row_starts.repeat(lengths), xs.indptr[ys.indptr]
    return csr_array(csr_components, shape=(len(roi), batch_size * height * width))


def _build_axis_weights(bounds: np.ndarray, bin_count: int, length: int, options: dict[str, Any]) -> csr_array:
    """(rois · bin_count, length): the mean of the linear weights of each bin's samples, along one axis."""
    extent = bounds[:, 1] - bounds[:, 0]
    size = (extent if options["aligned"] else extent.clip(1)) / bin_count
    sample_counts = np.full_like(size, ratio) if (ratio := options["sampling_ratio"]) > 0 else np.ceil(size).clip(0)
    per_bin = sample_counts.astype(int).repeat(bin_count)
    row = np.arange(len(per_bin)).repeat(per_bin)
    (roi, bin_index), sample = np.divmod(row, bin_count), np.arange(len(row)) - (per_bin.cumsum() - per_bin)[row]
    step = size[roi]
    bin_start = bounds[roi, 0] + bin_index.astype(size.dtype) * step
    coordinate = bin_start + (sample + 0.5).astype(size.dtype) * step / sample_counts[roi]
    sample_weight = ((coordinate >= -1) & (coordinate <= length)) / sample_counts[roi]
    fraction, lower_index = np.modf(coordinate.clip(0, length - 1))
    columns = np.concatenate([lower_index, (lower_index + 1).clip(max=length - 1)]).astype(int)
    weights = np.concatenate([sample_weight * (1 - fraction), sample_weight * fraction])
    return csr_array((weights, (np.tile(row, 2), columns)), shape=(len(per_bin), length))


def _get_geometry(options: dict[str, Any]) -> tuple[float, int, int]:
    if options["pool_mode"] != _AVERAGE:
        raise NotImplementedError("the op roi_align with pool_mode='max' needs the compiled mmcv. Use pool_mode='avg'.")
    return options["spatial_scale"], options["aligned_height"], options["aligned_width"]


def _get_sampling_options(options: dict[str, Any]) -> tuple[int, bool]:
    return options["sampling_ratio"], options["aligned"]
