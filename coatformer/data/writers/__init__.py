"""One module per label format that `predict --format` writes. The modules of `formats/` read the result back."""

from .base import DataSetWriter
from .coco import CocoWriter
from .labelme import LabelmeWriter
from .masks import MasksWriter
from .voc import VocWriter
from .yolo import YoloWriter

WRITERS: dict[str, type[DataSetWriter]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "voc": VocWriter,
    "labelme": LabelmeWriter,
    "masks": MasksWriter,
}
