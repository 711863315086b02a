"""Exporting a backbone's feature maps."""

from typing import Any

from torch import Tensor, nn

from ...errors import UsageError
from ..base.export import Exportable, ExportAdapter


class FeatureMaps(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> list[Tensor]:
        return self.network.forward_intermediates(image, intermediates_only=True)


class BackboneExport(ExportAdapter):
    def create_exportable(self) -> Exportable:
        network = self.model.backbone.net
        if not hasattr(network, "forward_intermediates"):
            raise UsageError(f"timm gives no feature maps of {self.model.spec.architecture}, and it has no classifier")
        output_names = [f"stage_{i}" for i in range(len(network.feature_info))]
        return Exportable(FeatureMaps(network), output_names, "the backbone's feature maps")


ADAPTER = BackboneExport
