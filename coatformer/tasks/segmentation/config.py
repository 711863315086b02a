"""Adapting a segmenter's config."""

from typing import Any

from mmengine.config import ConfigDict

from ...data.masks import IGNORE_INDEX
from ...openmmlab.configs import find_by_type
from ..openmmlab_base.config import OpenMMLabConfig
from .inference import Segmenter


class SegmentationConfig(OpenMMLabConfig):
    model_class = Segmenter
    custom_kind = "segmenter"

    @staticmethod
    def matches_model(model_config: ConfigDict) -> bool:
        return "decode_head" in model_config

    def create_augmentation(self, level: str, resize: dict[str, Any], steps: list[Any]) -> list[dict[str, Any]]:
        """Every level crops, because the images of a batch must have one size."""
        crop = find_by_type(steps, "RandomCrop")[:1] or [{"type": "RandomCrop", "crop_size": min(resize["scale"])}]
        if level == "none":
            return [{"type": "Resize", **resize}, *crop]
        if level == "light":
            color_ranges = dict.fromkeys(["contrast_range", "saturation_range"], (0.8, 1.2))
            return [
                {"type": "RandomResize", "ratio_range": (0.8, 1.25), **resize},
                *crop,
                {"type": "PhotoMetricDistortion", "brightness_delta": 20, "hue_delta": 2, **color_ranges},
            ]
        return [
            {"type": "RandomResize", "ratio_range": (0.5, 2.0), **resize},
            *crop,
            {"type": "PhotoMetricDistortion", "hue_delta": 8},
            {"type": "RandomRotate", "prob": 0.5, "degree": 15, "seg_pad_val": IGNORE_INDEX},
        ]


ADAPTER = SegmentationConfig
