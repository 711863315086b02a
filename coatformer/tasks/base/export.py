"""The export job: a model in a form that ONNX can represent."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import nn

from .inference import InferenceModel


class Exportable(NamedTuple):
    module: nn.Module
    """Maps a batch of images to tensors, with no data-dependent control flow."""
    output_names: list[str]
    description: str


class ExportAdapter(ABC):
    def __init__(self, model: InferenceModel) -> None:
        self.model = model

    @abstractmethod
    def create_exportable(self) -> Exportable: ...

    def create_comparison_rules(self) -> Any:
        """Return an `export.check.Rules` if the outputs cannot be compared element-wise, and otherwise None."""
        return None

    def get_preprocessing(self) -> dict[str, Any]:
        """Return the `preprocessing` entry of the file's metadata."""
        return self.model.spec.preprocessing
