"""Non-maximum suppression that becomes one ONNX operator."""

from typing import Any

import torch
import torchvision
from torch import Tensor

from ...errors import UsageError


def suppress_boxes(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: Tensor, cfg: Any) -> Tensor:
    """Return the kept indices, best first, and then a padding index 0. Boxes compete only within their group.

    The padding keeps later tensors from being empty, which neither mmdet's heads nor every runtime can take.
    """
    if unknown := cfg.nms.keys() - {"type", "iou_threshold", "class_agnostic", "split_thr"}:
        raise UsageError(f"ONNX has no NMS with {' or '.join(sorted(unknown))}. Remove that from the model's test_cfg.")
    if not cfg.nms.get("class_agnostic"):
        boxes = boxes + groups[:, None] * (boxes.amax((0, 1)) - boxes.amin((0, 1)) + 1)
    limit = cfg.max_per_img if cfg.max_per_img > 0 else 2**31 - 1
    keep_indices = nms(boxes, scores, threshold, cfg.nms.iou_threshold, limit)
    return torch.cat([keep_indices, keep_indices.new_zeros(1)])


@torch.library.custom_op("coatformer::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, threshold: Tensor, iou: float, limit: int) -> Tensor:
    """torchvision's has no `limit`, so a runtime would go on to compare every pair of boxes."""
    (candidates,) = torch.where(scores > threshold)
    return candidates[torchvision.ops.nms(boxes[candidates], scores[candidates], iou)[:limit]]


@nms.register_fake
def _infer_nms_shape(boxes: Tensor, scores: Tensor, threshold: Tensor, iou: float, limit: int) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)
