"""Exporting a segmenter."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import UsageError
from ..base.export import Exportable
from ..openmmlab_base.export import OpenMMLabExport


class ExportableSegmenter(nn.Module):
    """mmseg's whole-image inference: one logit for each class at every pixel."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.decode_head

    def forward(self, image: Tensor) -> Tensor:
        logits = self.head(self.backbone(image))
        return F.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=self.head.align_corners)


class SegmentationExport(OpenMMLabExport):
    def create_exportable(self) -> Exportable:
        if self.model.module.test_cfg.get("mode") == "slide":
            raise UsageError("an exported segmenter sees its whole input, and this model's test_cfg has mode='slide'")
        return Exportable(ExportableSegmenter(self.model.module), ["logits"], "the whole segmenter")


ADAPTER = SegmentationExport
