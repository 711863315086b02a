"""The options of `coatformer train`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UsageError, format_list, require_integer
from ..tasks.base.data import DatasetOptions
from ..weights.spec import VALID_SIZES
from .augmentation import AUGMENT_LEVELS
from .flips import FLIP_DIRECTIONS


@dataclass
class TrainingOptions:
    """docs/training.md describes them."""

    data: Path | str | None = None
    weights: Path | str | None = None
    work_dir: Path | str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    size: int | None = None
    ignore_index: int | None = None
    label_source: str | None = None
    unlabeled_images: str | None = None
    flips: str | None = None
    augment: str | None = None
    early_stopping_epochs: int | None = None
    seed: int | None = None
    resume: bool | Path | str = False
    device: str | None = None
    amp: bool | None = None
    compile: bool = False
    auto_scale_lr: bool = False
    launcher: str | None = None
    cfg_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.cfg_options = dict(self.cfg_options or {})
        self.epochs = self.cfg_options.pop("train_cfg.max_epochs", self.epochs)  # so that the schedule is rescaled
        self.batch_size = self.cfg_options.pop("train_dataloader.batch_size", self.batch_size)
        require_integer("--epochs", self.epochs, range(1, 10**6))
        require_integer("--batch-size", self.batch_size, range(1, 10**6))
        require_integer("--size", self.size, VALID_SIZES)
        require_integer("--seed", self.seed, range(2**31))
        require_integer("--early-stopping-epochs", self.early_stopping_epochs, range(1, 10**6))
        for flag, value, choices in (
            ("--flips", self.flips, FLIP_DIRECTIONS),
            ("--augment", self.augment, AUGMENT_LEVELS),
        ):
            if value not in (None, *choices):
                raise UsageError(f"{flag} must be one of {format_list(choices)}, not {value!r}")
        self.dataset_options.validate(self.data)

    @property
    def dataset_options(self) -> DatasetOptions:
        return DatasetOptions(self.ignore_index, self.label_source, self.unlabeled_images)
