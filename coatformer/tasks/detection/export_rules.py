"""How an exported detector is compared with mmdet's: object by object, since a near-tie may change a list."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_iou

from .processing import DEFAULT_THRESHOLD

Outputs = Sequence[Tensor]

# The fraction of objects that may exceed the limit. One near-tie in a top-k or an NMS replaces a few, and int8 many.
_OUTLIERS, _INT8_OUTLIERS = 0.1, 0.5


class ObjectRules:
    """A detector's `export.check.Rules`."""

    supports_batches, unit = False, "confident objects"
    float_layers = ("rpn_cls", "rpn_reg", "fc_cls", "fc_reg", "conv_logits")
    # Without a threshold there are objects to compare, whatever the detector was trained to find.
    overrides: Sequence[dict[str, float]] = ({}, {"score_threshold": 0.0})

    def __init__(self, model: Any) -> None:
        self.model, self.threshold = copy.deepcopy(model), model.test_cfg.rcnn.score_thr
        if self.model.roi_head.with_mask:
            head = self.model.roi_head.mask_head
            (head[-1] if isinstance(head, nn.ModuleList) else head).predict_by_feat = _keep_masks_unpasted

    def compute_expected(self, image: Tensor, samples: Any, override: dict[str, float]) -> Outputs:
        from mmdet.structures import DetDataSample

        size = tuple(image.shape[2:])
        samples = copy.deepcopy(samples) or [DetDataSample(metainfo={"img_shape": size, "ori_shape": size})]
        self.model.roi_head.test_cfg.score_thr = override.get("score_threshold", self.threshold)
        instances = self.model.predict(image, samples, rescale=False)[0].pred_instances
        return [instances[key] for key in ("bboxes", "scores", "labels", "masks") if key in instances]

    def compute_error(self, pairs: Sequence[tuple[Outputs, Outputs]], int8: bool) -> float:
        """Return the error that most objects of both sides stay within."""
        errors = torch.cat([_compute_object_errors(*sides) for pair in pairs for sides in (pair, pair[::-1])])
        quantile = 1 - (_INT8_OUTLIERS if int8 else _OUTLIERS)
        return float(errors.quantile(quantile, interpolation="lower")) if len(errors) else 0.0

    def compute_agreement(self, pairs: Sequence[tuple[Outputs, Outputs]]) -> float | None:
        """The fraction of confident objects that are found again, with their class and an IoU of 0.5."""
        is_matched = []
        for (boxes, scores, labels, *_), (other_boxes, _, other_labels, *_) in pairs:
            same = (box_iou(boxes, other_boxes) >= 0.5) & (labels[:, None] == other_labels)
            is_matched += same.any(1)[scores >= DEFAULT_THRESHOLD].tolist()
        return sum(is_matched) / len(is_matched) if is_matched else None


def _keep_masks_unpasted(mask_preds: Outputs, results_list: Any, activate_map: bool = False, **_: Any) -> Any:
    """Replaces a mask head's last step. `activate_map` is mmdet's word for having had the sigmoid."""
    (masks,), (instances,) = mask_preds, results_list
    masks = masks[range(len(instances)), instances.labels.clamp(max=masks.shape[1] - 1)]
    instances.masks = masks if activate_map else masks.sigmoid()
    return results_list


def _compute_object_errors(outputs: Outputs, other_outputs: Outputs) -> Tensor:
    """Return each object's distance to the nearest of `other_outputs` in its class, or 1 if there is none.

    That is the largest of three differences: of a box's edge over its longer side, of the score, and the mask's mean.
    """
    (boxes, scores, labels, *masks), (other_boxes, other_scores, other_labels, *other_masks) = outputs, other_outputs
    if not len(boxes) or not len(other_boxes):
        return torch.ones(len(boxes))
    sides = (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True).clamp(min=1)
    errors = (torch.cdist(boxes, other_boxes, torch.inf) / sides).maximum((scores[:, None] - other_scores).abs())
    errors, nearest = errors.where(labels[:, None] == other_labels, 1).min(1)
    for mask, other in zip(masks, other_masks, strict=True):
        errors = errors.maximum((mask - other[nearest]).abs().mean((1, 2)))
    return errors.clamp(max=1)
