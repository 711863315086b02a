"""The sigmoid focal loss (Lin et al. 2017). MMDetection and MMSegmentation call this op on a GPU only."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .gradients import fill_gradients, upcast_to_fp32


def sigmoid_focal_loss_forward(logits: Tensor, labels: Tensor, weight: Tensor, loss: Tensor, **options: float) -> None:
    loss.copy_(_compute_focal_loss(logits, labels, weight, **options))


def sigmoid_focal_loss_backward(logits: Tensor, labels: Tensor, weight: Tensor, grad: Tensor, **options: float) -> None:
    """The derivative of each loss by its logit. mmcv multiplies it by the loss's gradient."""
    fill_gradients(
        [grad], lambda x: _compute_focal_loss(x, labels, weight, **options), [logits], torch.ones_like(logits)
    )


def _compute_focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """−α_t (1 − p_t)^γ log p_t, (n, classes). A label outside the class indices is the background.

    torchvision's version is not used: for γ < 1 its gradient is NaN once p_t rounds to 1.
    """
    is_positive = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    margin = upcast_to_fp32(torch.where(is_positive, logits, -logits))  # p_t = sigmoid(margin)
    loss = -(gamma * F.logsigmoid(-margin)).exp() * F.logsigmoid(margin)
    loss = torch.where(is_positive, alpha * loss, (1 - alpha) * loss)
    return loss * weight[labels, None] if len(weight) else loss
