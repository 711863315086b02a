"""Grad-CAM for a segmenter."""

from typing import Any

from torch import Tensor

from ..base.explain import GradCamTarget
from ..openmmlab_base.explain import OpenMMLabExplain


class SegmentationExplain(OpenMMLabExplain):
    def compute_gradcam_target(self, inputs: Tensor, samples: Any, class_index: int | None) -> GradCamTarget:
        """The class's mean logit over its predicted pixels, or over all pixels if it has none.

        The default class is the largest except the first, which is usually the background.
        """
        segmenter = self.model.module
        (logits,) = segmenter.decode_head(segmenter.extract_feat(inputs))
        classes = logits.argmax(0)
        if class_index is None:
            class_index = int(classes[classes > 0].mode().values) if classes.any() else 0
        is_predicted, class_logits = classes == class_index, logits[class_index]
        return class_index, (class_logits[is_predicted] if is_predicted.any() else class_logits).mean()


ADAPTER = SegmentationExplain
