"""Drawing and writing a classifier's prediction."""

from typing import Any

from PIL import Image

from ...visualization import drawing
from ..base.outputs import OutputAdapter
from ..prediction import Prediction


class ClassificationOutputs(OutputAdapter):
    def draw_prediction(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        (record,) = prediction.records
        name = record.get("synset", record["label"])
        caption = f"{self.spec.get_caption(name)} {record['score']:.2f}"
        return drawing.draw_caption(image, self.spec.labels.names.index(name), caption)

    def get_table_columns(self) -> list[str]:
        return ["label", "score"]

    def create_table_row(self, prediction: Prediction) -> list[Any]:
        (record,) = prediction.records
        return [record["label"], record["score"]]


ADAPTER = ClassificationOutputs
