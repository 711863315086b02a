"""Drawing and writing a detector's prediction."""

from collections import Counter
from typing import Any

from PIL import Image

from ...visualization import drawing
from ..base.outputs import OutputAdapter
from ..prediction import Prediction
from .processing import DEFAULT_THRESHOLD


class DetectionOutputs(OutputAdapter):
    def draw_prediction(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        objects = [
            (self.spec.labels.names.index(record["label"]), f"{record['label']} {record['score']:.2f}", record)
            for record in sorted(self.select_objects(prediction), key=lambda record: -record["score"])
        ]
        return drawing.draw_objects(image, objects)

    def create_table_row(self, prediction: Prediction) -> list[Any]:
        counts = Counter(record["label"] for record in self.select_objects(prediction))
        return [counts[name] for name in self.spec.labels.names]

    def select_objects(self, prediction: Prediction) -> list[dict[str, Any]]:
        """The records of a model without thresholds include all detections, however low their score."""
        return [record for record in prediction.records if self.spec.thresholds or record["score"] >= DEFAULT_THRESHOLD]

    def create_records(self, prediction: Prediction, image_id: int, name: str) -> list[dict[str, Any]]:
        return [{"image_id": image_id, **record} for record in prediction.records]


ADAPTER = DetectionOutputs
