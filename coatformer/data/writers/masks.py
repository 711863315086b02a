"""A PNG mask per image, with the values or colors of the masks that the model was trained on."""

import io

import numpy as np
import yaml

from ...runtime.atomic import write_files, write_text
from ..description import Sample
from ..masks import to_user_mask, uses_alpha
from .base import DataSetWriter


class MasksWriter(DataSetWriter):
    task = "segmentation"

    def write_labels(self, sample: Sample, class_map: np.ndarray | None) -> None:
        assert class_map is not None
        buffer = io.BytesIO()
        to_user_mask(class_map, self.labels).save(buffer, "PNG")
        write_files({self.root / "masks" / f"{sample.path.stem}.png": buffer.getbuffer()})

    def finish(self) -> None:
        names = dict(zip(self.labels.values or [], self.class_names.values(), strict=True))
        if uses_alpha(self.labels):  # no format of label map has transparency
            self.write_lines("classes.txt", names.values())
        elif self.labels.colour_masks:
            lines = ("{}:{},{},{}::".format(name, *color.to_bytes(3, "big")) for color, name in names.items())
            self.write_lines("labelmap.txt", lines)
        else:
            write_text(self.root / "data.yaml", yaml.safe_dump({"names": names}, allow_unicode=True, sort_keys=False))
