"""Initial weights for a backbone under OpenMMLab's heads."""

import copy
from typing import Any

import torch
from mmengine.registry import MODELS, DefaultScope

from ...openmmlab.backbone import CoAtFormerBackbone
from ...openmmlab.configs import iter_dicts
from ...weights.checkpoints import StateDict
from ...weights.store import StoredModel
from ...weights.strict import is_smaller_size, load_state_dict_strictly
from ..base.training import TrainingAdapter
from ..class_rows import RowLayout

_MASK_HEAD_PREFIX = "roi_head.mask_head."


class OpenMMLabTraining(TrainingAdapter):
    def load_initial_weights(self, model: Any, stored: StoredModel, has_same_classes: bool) -> str:
        """Load all of a model with the same heads, except the class-dependent layers if the classes differ.

        From any other model, and from one of a smaller size, only the backbone is loaded.
        """
        if _is_backbone_only(model, stored):
            return model.backbone.load_stored_model(stored) + " That is the backbone alone: the heads start anew."

        model_state_dict = model.state_dict()
        shared_keys = model_state_dict.keys() & stored.state_dict.keys()
        resized_keys = {key for key in shared_keys if model_state_dict[key].shape != stored.state_dict[key].shape}
        class_keys = list(self._find_class_shapes(model_state_dict)) if resized_keys or not has_same_classes else []
        skipped_keys = class_keys if resized_keys & set(class_keys) or not has_same_classes else []
        mask_keys, stored_mask_keys = (
            [key for key in state_dict if key.startswith(_MASK_HEAD_PREFIX)]
            for state_dict in (model_state_dict, stored.state_dict)
        )
        if not stored_mask_keys:  # it was trained on boxes only
            skipped_keys += mask_keys
        return load_state_dict_strictly(
            model, stored.state_dict, stored.source, skipped_keys, [] if mask_keys else stored_mask_keys
        )

    def find_row_layouts(self, model: Any, stored: StoredModel, class_count: int) -> dict[str, RowLayout]:
        if _is_backbone_only(model, stored):
            return {}
        state_dict, layouts = model.state_dict(), {}
        added_class_count = class_count - len(stored.require_spec().labels.names)
        for key, larger_shape in self._find_class_shapes(state_dict).items():
            if key not in stored.state_dict and key.startswith(_MASK_HEAD_PREFIX):
                continue
            row_count, *row_shape = state_dict[key].shape
            step = larger_shape[0] - row_count
            layout = _infer_row_layout(key, step) if list(larger_shape[1:]) == row_shape else None
            expected_shape = (row_count - step * added_class_count, *row_shape)
            if not layout or key not in stored.state_dict or stored.state_dict[key].shape != expected_shape:
                return {}
            layouts[key] = layout
        return layouts

    def _find_class_shapes(self, state_dict: StateDict) -> dict[str, torch.Size]:
        """Return the shapes that would differ with one more class."""
        model_config = copy.deepcopy(self.cfg.model)
        for config in {id(config): config for config in iter_dicts(model_config)}.values():
            for key in config.keys() & {"num_classes", "num_things_classes"}:
                config[key] += config.get("type") != "RPNHead"
        with DefaultScope.overwrite_default_scope(self.cfg.get("default_scope")), torch.random.fork_rng([]):
            shapes = {key: value.shape for key, value in MODELS.build(model_config).state_dict().items()}
        return {key: shapes[key] for key, value in state_dict.items() if shapes[key] != value.shape}


def _is_backbone_only(model: Any, stored: StoredModel) -> bool:
    """Whether `stored` has other heads than `model`, or a smaller backbone."""
    backbone = getattr(model, "backbone", None)
    head_keys, stored_head_keys = (
        {key for key in state_dict if not key.startswith(("backbone.", _MASK_HEAD_PREFIX))}
        for state_dict in (model.state_dict(), stored.state_dict)
    )
    has_other_heads = not head_keys & stored_head_keys or bool(
        head_keys - stored_head_keys and stored_head_keys - head_keys
    )
    return isinstance(backbone, CoAtFormerBackbone) and (has_other_heads or is_smaller_size(stored, backbone.net))


def _infer_row_layout(key: str, step: int) -> RowLayout | None:
    """`step` is the number of rows that a class adds. None stands for an unknown layout, such as YOLOv3's."""
    if step == 1:
        return RowLayout()
    if ".fc_reg." in key:
        return RowLayout(rows_per_class=step)
    return RowLayout(group_count=step) if "cls" in key else None
