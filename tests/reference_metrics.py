"""Metrics from their definitions. They share no code with the package."""

import numpy as np


def compute_miou(predicted, ground_truth, class_values):
    """The mean IoU in percent, over the pixels whose ground truth is one of `class_values`."""
    is_labeled = np.isin(ground_truth, class_values)
    pairs = [(predicted[is_labeled] == value, ground_truth[is_labeled] == value) for value in class_values]
    return 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])
