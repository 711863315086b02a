"""Makes mmdet's mask heads return each mask within its box, as `box_masks.py` takes it."""

import functools
from typing import Any

import torch
from torch import Tensor


def find_mask_heads(detector: Any) -> list[Any]:
    """Return the detector's FCNMaskHeads."""
    return [head for head in detector.modules() if hasattr(head, "conv_logits") and hasattr(head, "upsample")]


def keep_masks_in_boxes(detector: Any) -> None:
    """Make the `masks` of a Mask R-CNN's predictions (objects, 28, 28) probabilities."""
    for head in find_mask_heads(detector):
        head._predict_by_feat_single = functools.partial(_predict_box_masks, head._predict_by_feat_single)


def _predict_box_masks(paste: Any, mask_preds: Tensor, bboxes: Tensor, labels: Tensor, **kwargs: Any) -> Tensor:
    if kwargs["rcnn_test_cfg"].mask_thr_binary != 0.5:
        return paste(mask_preds, bboxes, labels, **kwargs)
    if kwargs["rescale"]:
        bboxes /= bboxes.new_tensor(kwargs["img_meta"]["scale_factor"]).repeat(2)  # in place, as mmdet expects
    masks = torch.as_tensor(mask_preds)[range(len(labels)), labels if mask_preds.shape[1] > 1 else 0]
    return masks if kwargs["activate_map"] else masks.sigmoid()
