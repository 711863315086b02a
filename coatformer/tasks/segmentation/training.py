"""Training a segmenter."""

from ...openmmlab.configs import iter_dicts
from ..openmmlab_base.training import OpenMMLabTraining


class SegmentationTraining(OpenMMLabTraining):
    @property
    def is_accurate_in_bfloat16(self) -> bool:
        return next(iter_dicts(self.cfg.model.decode_head)).get("type") == "UPerHead"


ADAPTER = SegmentationTraining
