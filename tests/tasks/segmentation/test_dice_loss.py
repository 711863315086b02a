"""The class-balanced Dice loss, against its formula."""

import torch
from torch import nn

from coatformer.openmmlab.loss import BalancedDiceLoss


def test_balanced_dice_loss_equals_its_formula():
    logits, target = torch.randn(2, 4, 5, 6, requires_grad=True), torch.randint(3, (2, 5, 6))
    target[0, :2] = 255
    p, known = logits.softmax(1), target != 255
    weights = torch.stack([((target == c).sum() / known.sum() + 0.005) ** -0.5 for c in range(4)])
    dice = [2 * p[:, c][target == c].sum() / (p[:, c][known].sum() + (target == c).sum()) for c in range(3)]
    expected = nn.functional.cross_entropy(logits, target, weights, ignore_index=255) + 1 - sum(dice) / 3
    torch.testing.assert_close(BalancedDiceLoss()(logits, target), expected)
    nothing = BalancedDiceLoss()(logits, torch.full_like(target, 255))
    assert nothing == 0 and not torch.autograd.grad(nothing, logits)[0].any()
