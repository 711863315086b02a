"""Exporting a classifier."""

from ..base.export import Exportable, ExportAdapter


class ClassificationExport(ExportAdapter):
    def create_exportable(self) -> Exportable:
        return Exportable(self.model.backbone.net, ["logits"], "the whole classifier")


ADAPTER = ClassificationExport
