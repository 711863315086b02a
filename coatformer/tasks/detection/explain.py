"""Grad-CAM for a two-stage detector."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base.explain import GradCamTarget
from ..openmmlab_base.explain import OpenMMLabExplain
from .processing import DEFAULT_THRESHOLD


class DetectionExplain(OpenMMLabExplain):
    def compute_gradcam_target(self, inputs: Tensor, samples: Any, class_index: int | None) -> GradCamTarget:
        """The box head's logit, summed over the class's confident boxes, or else that of its best box.

        The default class is that of the best box.
        """
        detector = self.model.module
        feature_maps, head = detector.extract_feat(inputs), detector.roi_head
        with torch.no_grad():
            proposals = detector.rpn_head.predict(feature_maps, samples)
            (instances,) = head.predict(feature_maps, proposals, samples, rescale=False)
        if class_index is not None:
            instances = instances[instances.labels == class_index]
        if not len(instances):
            return None
        class_index = int(instances.labels[instances.scores.argmax()])
        min_score = min(DEFAULT_THRESHOLD, instances.scores.max())
        boxes = instances.bboxes[(instances.labels == class_index) & (instances.scores >= min_score)]
        last_stage = [head.num_stages - 1] if hasattr(head, "num_stages") else []
        logits = head._bbox_forward(*last_stage, feature_maps, F.pad(boxes, (1, 0)))["cls_score"]
        return class_index, logits[:, class_index].sum()


ADAPTER = DetectionExplain
