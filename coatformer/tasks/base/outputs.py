"""The outputs job: how predictions are drawn and written."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from PIL import Image

from ...weights.spec import ModelSpec
from ..prediction import Prediction


class OutputAdapter(ABC):
    label_image_patterns: ClassVar[tuple[str, ...]] = ()
    """The paths of the files from `create_label_images`, with {} for the input's name."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @abstractmethod
    def draw_prediction(self, image: Image.Image, prediction: Prediction) -> Image.Image: ...

    def get_table_columns(self) -> list[str]:
        """Return the headings of `predictions.csv` that follow those of the input."""
        return self.spec.labels.names

    @abstractmethod
    def create_table_row(self, prediction: Prediction) -> list[Any]:
        """Return one value for each of `get_table_columns`."""

    def select_objects(self, prediction: Prediction) -> list[dict[str, Any]] | None:
        """Return the records of the objects to draw, count and use as labels; or None if the task has no objects."""
        return None

    def create_records(self, prediction: Prediction, image_id: int, name: str) -> list[dict[str, Any]]:
        """Return the entries of `predictions.json` for the input `name`."""
        return prediction.records

    def create_label_images(self, prediction: Prediction) -> list[Image.Image]:
        """Return one image for each of `label_image_patterns`."""
        return []
