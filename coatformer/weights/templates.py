"""Conversion between an OpenMMLab model config and the plain values of a `ModelSpec`.

A model directory stores only sizes and switches. Every `type`, and so all code that runs, is from `HEAD_TEMPLATES`.
"""

import json
from typing import Any

from .spec import ModelSpec

RESIZE_KEYS = ("scale", "keep_ratio", "interpolation", "factor", "overlap", "static_shape")
"""The keys of `ModelSpec.preprocessing` that configure the resize. The others configure the data preprocessor."""

_TRAINING_KEYS = {"train_cfg", "init_cfg", "pretrained", "_scope_", "loss_bbox", "loss_mask", "loss_decode"}

_BOX_HEAD = {"bbox_coder": {"type": "DeltaXYWHBBoxCoder"}, "loss_cls": {"type": "CrossEntropyLoss"}}
_ROI_EXTRACTOR = {"type": "SingleRoIExtractor", "roi_layer": {"type": "RoIAlign"}}
_SYNC_BN = {"norm_cfg": {"type": "SyncBN"}}
_ROI_HEAD = {
    "bbox_roi_extractor": _ROI_EXTRACTOR,
    "mask_roi_extractor": _ROI_EXTRACTOR,
    "mask_head": {"type": "FCNMaskHead"},
}
_TWO_STAGE_DETECTOR = {
    "data_preprocessor": {"type": "DetDataPreprocessor"},
    "neck": {"type": "FPN"},
    "rpn_head": {"type": "RPNHead", "anchor_generator": {"type": "AnchorGenerator"}, **_BOX_HEAD},
    "test_cfg": {"rpn": {"nms": {"type": "nms"}}, "rcnn": {"nms": {"type": "nms"}}},
}

HEAD_TEMPLATES: dict[str, dict[str, Any]] = {
    "mask_rcnn": {
        "type": "MaskRCNN",
        **_TWO_STAGE_DETECTOR,
        "roi_head": {"type": "StandardRoIHead", **_ROI_HEAD, "bbox_head": {"type": "Shared2FCBBoxHead", **_BOX_HEAD}},
    },
    "cascade_mask_rcnn": {
        "type": "CascadeRCNN",
        **_TWO_STAGE_DETECTOR,
        "roi_head": {
            "type": "CascadeRoIHead",
            **_ROI_HEAD,
            "bbox_head": [{"type": "ConvFCBBoxHead", **_BOX_HEAD, **_SYNC_BN}],
        },
    },
    "upernet": {
        "type": "EncoderDecoder",
        "data_preprocessor": {"type": "SegDataPreProcessor"},
        "decode_head": {"type": "UPerHead", **_SYNC_BN},
        "auxiliary_head": {"type": "FCNHead", **_SYNC_BN},
    },
}
"""The module types of each kind in format versions 1 and 2.

Stored models depend on these entries. Changing one requires a new `FORMAT_VERSION` and a migration.
"""


def find_template_kind(model_type: str) -> str | None:
    return next((kind for kind, template in HEAD_TEMPLATES.items() if template["type"] == model_type), None)


def create_model_config(spec: ModelSpec) -> dict[str, Any]:
    preprocessor = {key: value for key, value in spec.preprocessing.items() if key not in RESIZE_KEYS}
    heads = remove_training_keys(spec.heads) | {"data_preprocessor": preprocessor}
    backbone = {**spec.model_args, "model_name": spec.architecture, "type": "CoAtFormerBackbone"}
    return _add_types(heads, HEAD_TEMPLATES[spec.kind]) | {"backbone": backbone, "train_cfg": None}


def remove_training_keys(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: remove_training_keys(value) for key, value in config.items() if key not in _TRAINING_KEYS}
    return [remove_training_keys(item) for item in config] if isinstance(config, list | tuple) else config


def to_plain_values(model_config: dict[str, Any]) -> dict[str, Any]:
    """Return `model_config` as JSON values, without its `type` keys and its training keys."""

    def remove_type(sub_config: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in sub_config.items() if key != "type"}

    return json.loads(json.dumps(remove_training_keys(model_config), default=repr), object_hook=remove_type)


def _add_types(values: Any, template: Any) -> Any:
    """The last item of a list in `template` applies to all further items."""
    if isinstance(values, dict) and isinstance(template, dict):
        config = {key: _add_types(value, template.get(key)) for key, value in values.items()}
        return config | {"type": template["type"]} if "type" in template else config
    if isinstance(values, list) and isinstance(template, list):
        return [_add_types(item, template[min(i, len(template) - 1)]) for i, item in enumerate(values)]
    return values
