"""Adapting a detector's config."""

from typing import Any

from mmengine.config import ConfigDict

from ...errors import UsageError
from ...openmmlab.configs import find_by_type, iter_dicts
from ..openmmlab_base.config import OpenMMLabConfig
from .inference import Detector


class DetectionConfig(OpenMMLabConfig):
    model_class = Detector
    custom_kind = "detector"

    @staticmethod
    def matches_model(model_config: ConfigDict) -> bool:
        return "roi_head" in model_config or "bbox_head" in model_config

    @property
    def has_masks(self) -> bool:
        return any(config.get("mask_head") or config.get("loss_mask") for config in iter_dicts(self.cfg.model))

    def set_num_classes(self, num_classes: int, with_mask: bool) -> None:
        super().set_num_classes(num_classes, with_mask)
        model = self.cfg.model
        if "panoptic_head" in model:
            model.test_cfg.update(panoptic_on=False, instance_on=True)
        if not with_mask and "mask_head" in model.get("roi_head", {}):
            model.roi_head.update(mask_head=None, mask_roi_extractor=None)
        if not with_mask and self.has_masks:
            raise UsageError(f"{model.type} learns from masks, and this data has only boxes. Choose a box detector.")

    def create_augmentation(self, level: str, resize: dict[str, Any], steps: list[Any]) -> list[dict[str, Any]]:
        """No input exceeds validation's scale, or the fixed size to which the config pads. A crop enlarges objects."""
        for padding in find_by_type([steps, self.cfg.model.get("data_preprocessor")], "Pad", "BatchFixedSizePad"):
            resize = resize | {"scale": tuple(padding.get("size") or resize["scale"])}
        if level == "none":
            return [{"type": "Resize", **resize}]
        if level == "light":
            return [
                {"type": "RandomResize", "ratio_range": (0.8, 1.0), **resize},
                {"type": "YOLOXHSVRandomAug", "hue_delta": 2, "saturation_delta": 15, "value_delta": 20},
            ]
        return [
            {"type": "RandomCrop", "crop_type": "relative_range", "crop_size": (0.5, 0.5), "allow_negative_crop": True},
            {"type": "RandomResize", "ratio_range": (0.5, 1.0), **resize},
            {"type": "FilterAnnotations", "min_gt_bbox_wh": (2, 2), "keep_empty": False},
            {"type": "YOLOXHSVRandomAug", "hue_delta": 8, "saturation_delta": 40, "value_delta": 50},
        ]


ADAPTER = DetectionConfig
