"""Non-maximum suppression, and Soft-NMS (Bodla et al. 2017). Both return the kept indices, by descending score."""

import torch
import torchvision
from torch import Tensor

from .gradients import upcast_to_fp32

_LINEAR, _GAUSSIAN = 1, 2  # mmcv's codes for `method`. 0 is "naive".


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    corners = _apply_offset(boxes, offset)
    return torchvision.ops.nms(corners, scores.to(corners.dtype), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    detections: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Keep the best box, lower the scores of those that overlap it, and repeat. mmcv calls this on the CPU only.

    The first rows of `detections`, (n, 5), receive the kept boxes and their decayed scores.
    """
    corners, scores = _apply_offset(boxes, offset), upcast_to_fp32(scores).clone()
    remaining, keep_indices = torch.arange(len(boxes)), []
    while len(remaining):
        best_index = int(remaining[scores[remaining].argmax()])
        keep_indices.append(best_index)
        remaining = remaining[remaining != best_index]
        iou = torchvision.ops.box_iou(corners[best_index, None], corners[remaining])[
            0
        ].nan_to_num()  # 0 / 0 for empty boxes
        if method == _GAUSSIAN:
            scores[remaining] *= (-iou * iou / sigma).exp()
        else:
            scores[remaining] *= torch.where(iou < iou_threshold, 1, 1 - iou if method == _LINEAR else 0)
        remaining = remaining[scores[remaining] >= min_score]
    detections[: len(keep_indices)] = torch.column_stack([boxes[keep_indices], scores[keep_indices]])
    return torch.tensor(keep_indices, dtype=torch.long)


def _apply_offset(boxes: Tensor, offset: int) -> Tensor:
    """With `offset` 1, mmcv's boxes include their right and bottom edges. torchvision's never do."""
    boxes = upcast_to_fp32(boxes)
    return boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes
