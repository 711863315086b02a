"""The faster replacements for MMDetection's layers give the same results."""

import torch
from mmdet.models.roi_heads import HTCMaskHead
from mmdet.models.task_modules import MaxIoUAssigner
from torch import nn

from coatformer.tasks.detection.adjustments import optimize_for_cpu, vectorize_iou_calculator


def test_anchor_overlaps_equal_mmdet():
    corners = 100 * torch.rand(300, 2)
    boxes = torch.cat([corners, corners + 40 * torch.rand(300, 2) * (torch.rand(300, 2) > 0.1)], 1)
    head = nn.Module()
    head.assigner = MaxIoUAssigner(0.5, 0.3, iou_calculator=dict(type="mmdet.BboxOverlaps2D"))
    original = head.assigner.iou_calculator
    vectorize_iou_calculator(head)
    assert head.assigner.iou_calculator is not original
    for arguments in [(boxes[:20], boxes), (boxes[:0], boxes), (boxes[:20], boxes, "iof")]:
        assert torch.equal(head.assigner.iou_calculator(*arguments), original(*arguments))


def test_mask_head_with_extra_inputs_is_unchanged_on_cpu():
    detector = nn.Module()
    detector.train_cfg, detector.test_cfg = None, {}
    detector.roi_head = HTCMaskHead(
        num_convs=1, in_channels=4, conv_out_channels=4, loss_mask=dict(type="mmdet.CrossEntropyLoss")
    )
    x = torch.randn(3, 4, 14, 14)
    expected = detector.roi_head(x, None)
    optimize_for_cpu(detector)
    torch.testing.assert_close(detector.roi_head(x, None), expected)
