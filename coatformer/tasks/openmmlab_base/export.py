"""The ONNX metadata of an MMDetection or MMSegmentation model."""

from typing import Any

from ...weights.templates import RESIZE_KEYS
from ..base.export import ExportAdapter


class OpenMMLabExport(ExportAdapter):
    def get_preprocessing(self) -> dict[str, Any]:
        spec = self.model.spec
        resize = {key: value for key, value in spec.preprocessing.items() if key in (*RESIZE_KEYS, "pad_size_divisor")}
        return spec.normalization | resize | {"interpolation": resize.get("interpolation", "bilinear")}
