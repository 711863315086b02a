"""A RoI sampler for short runs. It needs mmdet, so the recipes that use it import it themselves."""

from typing import Any

import torch
from mmdet.models.task_modules import RandomSampler
from mmdet.registry import TASK_UTILS
from torch import Tensor


@TASK_UTILS.register_module()
class ClassBalancedSampler(RandomSampler):
    """Samples positives with a weight of 1 / (their class's count), so that rare classes are represented."""

    def _sample_pos(self, assign_result: Any, num_expected: int, **_: Any) -> Tensor:
        positives = torch.nonzero(assign_result.gt_inds > 0).flatten()
        if len(positives) <= num_expected:
            return positives
        labels = assign_result.labels[positives]
        return positives[torch.multinomial(1 / labels.bincount()[labels], num_expected)]
