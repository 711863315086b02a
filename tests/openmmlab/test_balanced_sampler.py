"""Sampling of positive proposals by class."""

from types import SimpleNamespace

import torch

from coatformer.openmmlab.sampler import ClassBalancedSampler


def test_sampled_positives_include_rare_class():
    labels = torch.tensor([-1] * 50 + [0] * 200 + [3] * 2)
    assigned = SimpleNamespace(labels=labels, gt_inds=labels + 1)
    chosen = ClassBalancedSampler(num=128, pos_fraction=0.25)._sample_pos(assigned, 32)
    assert labels[chosen.unique()].tolist() == [0] * 30 + [3] * 2
