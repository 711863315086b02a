"""Exporting a Mask R-CNN or a Cascade Mask R-CNN."""

from ..base.export import Exportable
from ..openmmlab_base.export import OpenMMLabExport
from .export_rules import ObjectRules
from .exportable import ExportableDetector


class DetectionExport(OpenMMLabExport):
    def create_exportable(self) -> Exportable:
        module = self.model.module
        output_names = ["boxes", "scores", "labels", *(["masks"] if module.roi_head.with_mask else [])]
        return Exportable(ExportableDetector(module), output_names, "the whole detector")

    def create_comparison_rules(self) -> ObjectRules:
        return ObjectRules(self.model.module)


ADAPTER = DetectionExport
