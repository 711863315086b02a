"""Changes to a built detector that keep its boxes exact, or give the same results faster."""

import functools
import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .masks import find_mask_heads

_NMS_SPLIT_THRESHOLD = 1000


def keep_boxes_in_float32(detector: Any) -> None:
    """mmdet gives anchors, boxes and RoIs the type of the outputs that they meet. Half precision is too coarse."""
    for name, module in detector.named_modules():
        if re.search(r"(^neck|(rpn|bbox|mask)_head(\.\d+)?)$", name):
            module.register_forward_hook(_cast_outputs_to_float32)


def _cast_outputs_to_float32(_module: object, _inputs: object, outputs: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, outputs)


def vectorize_iou_calculator(detector: Any) -> None:
    """mmdet's IoU works on pairs (x, y) along the last axis, which a CPU cannot vectorise."""
    for head in detector.modules():
        assigner: Any = getattr(head, "assigner", None)
        original = getattr(assigner, "iou_calculator", None)
        if type(original).__name__ == "BboxOverlaps2D" and original.dtype is None:  # type: ignore[union-attr]
            assigner.iou_calculator = functools.partial(_compute_overlaps, original)


def _compute_overlaps(original: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not all(isinstance(boxes, Tensor) and boxes.shape[1:] == (4,) for boxes in (a, b)):
        return original(a, b, *args, **kwargs)
    a, b = a.T[:, :, None], b.T.contiguous()
    width, height = (torch.minimum(a[i + 2], b[i + 2]).sub_(torch.maximum(a[i], b[i])).clamp_(min=0) for i in (0, 1))
    intersection = width * height
    union = ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])).sub_(intersection)
    return intersection.div_(union.clamp_(min=1e-6))


def optimize_for_cpu(detector: Any) -> None:
    """On a CPU, NMS takes many boxes one level or class at a time, and mask heads get channels-last features."""
    if not hasattr(detector, "roi_head") or not next(detector.parameters()).is_cpu:
        return
    proposal_cfgs = (detector.train_cfg or {}).get("rpn_proposal"), detector.test_cfg.get("rpn")
    for cfg in (*proposal_cfgs, detector.test_cfg.get("rcnn")):
        if cfg and cfg.get("nms", {}).get("type") == "nms" and not cfg["nms"].get("class_agnostic"):
            cfg["nms"].setdefault("split_thr", _NMS_SPLIT_THRESHOLD)
    for head in find_mask_heads(detector):
        if _convert_to_channels_last not in head._forward_pre_hooks.values():
            head.register_forward_pre_hook(_convert_to_channels_last)


def _convert_to_channels_last(_head: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (*(x.contiguous(memory_format=torch.channels_last) for x in inputs[:1]), *inputs[1:])


def raise_score_threshold(detector: Any, threshold: float) -> None:
    """Objects below `threshold` suppress none above it, and need no masks."""
    rcnn = (getattr(detector, "test_cfg", None) or {}).get("rcnn", {})
    if rcnn.get("nms", {}).get("type") == "nms":
        rcnn["score_thr"] = max(rcnn["score_thr"], threshold * 0.999)  # mmdet keeps only those above
