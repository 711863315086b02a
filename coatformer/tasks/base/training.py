"""The training job: initial weights, hooks, and the constraints of a run."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from mmengine.hooks import Hook

from ...weights.network import get_network_kwargs
from ...weights.origin import Origin
from ...weights.store import StoredModel, has_pretrained_weights
from ..class_rows import RowLayout, remap_class_rows


class TrainingAdapter(ABC):
    min_batch_size: ClassVar[int] = 2  # BatchNorm needs more than one value for each channel
    has_constant_input_size: ClassVar[bool] = True

    def __init__(self, config: Any) -> None:
        """`config` is the same task's `ConfigAdapter`."""
        self.config, self.cfg = config, config.cfg

    @property
    def is_accurate_in_bfloat16(self) -> bool:
        """Whether runs with `--data` use mixed precision by default."""
        return True

    @property
    def has_user_classes(self) -> bool:
        """Whether a run with `--data` learns the user's classes, which a flip may confuse."""
        return True

    def get_default_weights(self, own_data: bool) -> str | None:
        """`own_data` is whether `--data` is given."""
        name, kwargs = self.config.backbone.get("model_name"), get_network_kwargs(self.config.backbone)
        changed_keys = {key for key, value in kwargs.items() if (key, value) != ("in_chans", 3)}
        is_compatible = changed_keys <= {"img_size", "out_indices", "output_stride"}
        return name if name and is_compatible and has_pretrained_weights(name) else None

    def configure_random_initialization(self) -> str:
        """Disable the settings that suit only pretrained weights, and return a log message."""
        paramwise_cfg = self.cfg.optim_wrapper.get("paramwise_cfg") or {}
        neutral_values = [
            (paramwise_cfg, "layer_decay", 1.0),
            (paramwise_cfg, "head_lr_mult", 1.0),
            (self.config.backbone, "norm_eval", False),
            (self.config.backbone, "frozen_stages", -1),
        ]
        disabled_keys = []
        for sub_config, key, value in neutral_values:
            if sub_config.get(key, value) != value:
                sub_config[key] = value
                disabled_keys.append(key)
        if not disabled_keys:
            return "The run starts from random weights."
        keys = " or ".join(disabled_keys)
        return f"The run starts from random weights, without {keys}, which would only suit pretrained ones."

    @abstractmethod
    def load_initial_weights(self, model: Any, stored: StoredModel, has_same_classes: bool) -> str:
        """Load the compatible part of `stored` into `model`, and return a log message."""

    def remap_classes(self, model: Any, stored: StoredModel, names: list[str]) -> StoredModel | None:
        """Return `stored` with class layers for `names`, or None if no row of those layers can be kept."""
        stored_names = stored.require_spec().labels.names
        if set(names).isdisjoint(stored_names) or not (layouts := self.find_row_layouts(model, stored, len(names))):
            return None
        tensors = {
            key: remap_class_rows(stored.state_dict[key], layout, stored_names, names)
            for key, layout in layouts.items()
        }
        return replace(stored, state_dict=stored.state_dict | tensors)

    def find_row_layouts(self, model: Any, stored: StoredModel, class_count: int) -> dict[str, RowLayout]:
        """Return the layout of each class-dependent tensor of `stored`, or nothing if they do not all suit `model`."""
        return {}

    def create_origin(self, initial_weights: StoredModel | None, image_count: int) -> Origin:
        if initial_weights is None:
            return Origin(image_count)
        return Origin(image_count, initial_weights.name, None, sorted(initial_weights.sources))

    def compute_fingerprints(self) -> dict[str, str]:
        """Return the values, besides the `ModelSpec`, that a resumed run must share with its checkpoint."""
        return {}

    def prepare_model(self, model: Any) -> None:  # noqa: B027
        """Adjust the built `model` for training."""

    def create_hooks(self) -> list[Hook]:
        return []
