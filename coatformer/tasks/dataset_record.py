"""What a run stores about its dataset, in the JSON file that its config names as `own_data`."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..data.description import Labels, Pixels
from ..weights.migrations import get_inline_dataset_record


@dataclass(frozen=True)
class DatasetRecord:
    labels: Labels
    split: dict[str, Any] | None = None
    pixels: Pixels = field(default_factory=Pixels)
    image_count: int | None = None
    """The number of training images, before cropping and oversampling."""
    validation_digest: str | None = None
    """A hash of the validation images and their labels."""
    has_crops: bool = False
    is_analyzed: bool = False
    """Whether `DataAdapter.analyze_dataset` was applied."""

    def to_json(self) -> dict[str, Any]:
        return {
            "labels": asdict(self.labels),
            "split": self.split,
            "pixels": asdict(self.pixels),
            "images": self.image_count,
            "validation": self.validation_digest,
            "has_crops": self.has_crops,
            "fitted": self.is_analyzed,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "DatasetRecord":
        return cls(
            labels=Labels(**content["labels"]),
            split=content["split"],
            pixels=Pixels(**content.get("pixels", {})),
            image_count=content.get("images"),
            validation_digest=content.get("validation"),
            has_crops=content.get("has_crops", False),
            is_analyzed=content.get("fitted", False),
        )


def read_dataset_record(cfg: Config) -> DatasetRecord | None:
    """Return None unless `cfg` is the saved config of a run with `--data`."""
    if not (path := cfg.get("own_data")):
        return None
    return DatasetRecord.from_json(get_inline_dataset_record(cfg.to_dict()) or json.loads(Path(path).read_bytes()))
