"""The CPU time budget and the learning rate schedule that all systems in `peers.py` share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

WARM_UP_FRACTION = 1 / 12  # as in the n recipes


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and of its terminated children."""
    return sum(os.times()[:4])


@dataclass
class Budget:
    """It runs from the first sample that `sample_indices` yields, so it includes data loading but not start-up."""

    seconds: float
    startup_seconds: float = 0
    training_seconds: float = 0
    image_count: int = 0

    def sample_indices(self, dataset_length: int) -> Iterator[int]:
        """Yield shuffled epochs until `seconds` have elapsed."""
        self.startup_seconds = get_cpu_seconds()
        while True:
            for index in torch.randperm(dataset_length).tolist():
                self.training_seconds = get_cpu_seconds() - self.startup_seconds
                if self.training_seconds >= self.seconds:
                    return
                self.image_count += 1
                yield index

    def set_learning_rate(self, optimizer: torch.optim.Optimizer) -> None:
        """Apply a linear warm-up, then a linear decay that reaches zero when `seconds` have elapsed."""
        progress = self.training_seconds / self.seconds
        factor = min(0.01 + progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION), 1)
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * max(factor, 0)
