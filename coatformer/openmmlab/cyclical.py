"""The cyclical learning rate of ESPNetv2 (Mehta et al. 2019)."""

from typing import Any

from mmengine.optim.scheduler import _ParamScheduler
from mmengine.optim.scheduler.lr_scheduler import LRSchedulerMixin
from mmengine.optim.scheduler.param_scheduler import INF
from mmengine.registry import PARAM_SCHEDULERS

from ..errors import UsageError


@PARAM_SCHEDULERS.register_module()
class CyclicalLR(LRSchedulerMixin, _ParamScheduler):
    """lr(t) = lr_max − (t mod period) · lr_min, where lr_max is the optimizer's learning rate.

    Args:
        period: the number of learning rates in a cycle.
        min_ratio: lr_min ÷ lr_max, by default 1 ÷ period. As a ratio it follows layer decay and the batch size.
        hold: the epochs, or without `by_epoch` the iterations, for which each learning rate is used.
        kwargs: `begin`, `end` and `by_epoch`, as for mmengine's own schedulers.
    """

    def __init__(
        self, optimizer: Any, period: int = 5, min_ratio: float | None = None, hold: int = 1, **kwargs: Any
    ) -> None:
        if not all(isinstance(value, int) and value >= 1 for value in (period, hold)):
            raise UsageError(f"CyclicalLR's period and hold must be positive integers, not {period} and {hold}")
        self.period, self.hold = period, hold
        self.min_ratio = 1 / period if min_ratio is None else min_ratio
        if self.min_ratio <= 0 or (period - 1) * self.min_ratio >= 1:
            raise UsageError(
                f"with a min_ratio of {min_ratio}, CyclicalLR's learning rate would not fall and stay above 0"
            )
        super().__init__(optimizer, **kwargs)

    @classmethod
    def build_iter_from_epoch(
        cls, optimizer: Any, epoch_length: int, hold: int = 1, begin: int = 0, end: int = INF, **kwargs: Any
    ) -> "CyclicalLR":
        """Called by mmengine for `convert_to_iter_based=True`."""
        in_iterations = {"hold": hold * epoch_length, "begin": begin * epoch_length, "end": end * epoch_length}
        return cls(optimizer, **kwargs | in_iterations | {"by_epoch": False})

    def _get_value(self) -> list[float]:
        # Relative to the previous step, so that this scheduler can be chained with others.
        ratio = self._compute_factor(self.last_step) / self._compute_factor(max(0, self.last_step - 1))
        return [group["lr"] * ratio for group in self.optimizer.param_groups]

    def _compute_factor(self, step: int) -> float:
        return 1 - step // self.hold % self.period * self.min_ratio
