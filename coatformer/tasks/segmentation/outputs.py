"""Drawing and writing a segmenter's prediction."""

from typing import Any

from PIL import Image

from ...data.masks import to_user_mask
from ...visualization import drawing
from ..base.outputs import OutputAdapter
from ..prediction import Prediction

_MASK_PATTERN = "masks/{}.png"


class SegmentationOutputs(OutputAdapter):
    label_image_patterns = (_MASK_PATTERN,)

    def draw_prediction(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        assert prediction.classes is not None
        return drawing.draw_mask(image, prediction.classes, self.spec.labels.names)

    def create_table_row(self, prediction: Prediction) -> list[Any]:
        assert prediction.classes is not None
        pixel_counts = Image.fromarray(prediction.classes).histogram()[: len(self.spec.labels.names)]
        return [count / prediction.classes.size for count in pixel_counts]

    def create_records(self, prediction: Prediction, image_id: int, name: str) -> list[dict[str, Any]]:
        return [{"mask": _MASK_PATTERN.format(name)}]

    def create_label_images(self, prediction: Prediction) -> list[Image.Image]:
        assert prediction.classes is not None
        return [to_user_mask(prediction.classes, self.spec.labels)]


ADAPTER = SegmentationOutputs
