"""A segmentation loss for short runs, in which plain cross-entropy does not learn the small classes."""

from typing import Any

from mmengine.registry import MODELS
from torch import Tensor, nn

_MIN_FREQUENCY = 0.005  # added to each class's fraction of the pixels, which bounds the weights


@MODELS.register_module()
class BalancedDiceLoss(nn.Module):
    """Cross-entropy with each class weighted by 1 / √(its pixel frequency), plus the classes' mean soft Dice loss.

    mmseg's `DiceLoss` pools all classes into one, and its class weights are looked up one pixel at a time.
    """

    loss_name = "loss_balanced_dice"

    def forward(self, logits: Tensor, target: Tensor, ignore_index: int = 255, **_: Any) -> Tensor:
        """(b, classes, h, w) and (b, h, w) → a scalar. No operation synchronizes with the device."""
        is_labeled, class_count = (target != ignore_index).flatten(1), logits.shape[1]
        labels, mask = target.flatten(1) * is_labeled, is_labeled.float()
        log_p = logits.float().flatten(2).contiguous().log_softmax(1)  # slow where the classes are the last axis
        target_log_p = log_p.gather(1, labels[:, None]).squeeze(1)
        counts = labels.new_zeros(class_count).scatter_add(0, labels.flatten(), is_labeled.flatten().long())

        weights = (counts / counts.sum().clamp(min=1) + _MIN_FREQUENCY).rsqrt().take(labels) * mask
        cross_entropy = -(weights * target_log_p).sum() / weights.sum().clamp(min=1e-6)
        overlap = log_p.new_zeros(class_count).scatter_add(0, labels.flatten(), (target_log_p.exp() * mask).flatten())
        predicted = (log_p.exp() * mask[:, None]).sum((0, 2))
        dice, is_present = 2 * overlap / (predicted + counts).clamp(min=1), counts > 0
        return cross_entropy + ((1 - dice) * is_present).sum() / is_present.sum().clamp(min=1)
