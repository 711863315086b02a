"""Chooses the initial weights of a run."""

from dataclasses import dataclass
from typing import Any

from ..tasks.loading import Task
from ..weights.origin import Origin
from ..weights.store import StoredModel, open_model
from .options import TrainingOptions

INITIAL_WEIGHTS_KEY = "start"
"""Stores `InitialWeights.uri` in a checkpoint's `meta`."""


@dataclass
class InitialWeights:
    uri: str | None = None
    """None stands for random weights."""
    model: StoredModel | None = None
    """Also None in a resumed run, whose initial weights may no longer exist."""
    resumed_origin: Origin | None = None
    is_in_init_cfg: bool = False
    """Whether the backbone itself loads them, through its `init_cfg`."""

    def apply_to_config(self, task: Task) -> list[str]:
        """Make these the only initial weights that the config names, and return log messages."""
        task.cfg.load_from = None if self.is_in_init_cfg else self.uri
        if self.is_in_init_cfg:
            return ["The backbone starts from the weights that the config names."]
        for config in (task.cfg.model, task.config.backbone):
            config.pop("pretrained", None)
            if _get_init_checkpoint(config):
                config["init_cfg"] = None
        if self.uri is None:
            return [task.training.configure_random_initialization()]
        messages = [f"The run {'began' if self.resumed_origin else 'starts'} from the weights of {self.uri}."]
        state_dict = self.model.state_dict if self.model else {}
        bounds = [value for key, value in state_dict.items() if key.endswith("esa.bound")]
        if bounds and not bounds[0].any():
            messages.append(
                "Their attention is unbounded, so small marks on an image may change its predictions. See CHANGELOG.md."
            )
        return messages


def resolve_initial_weights(task: Task, flags: TrainingOptions, resumed: StoredModel | None) -> InitialWeights:
    """The precedence is: a resumed run's, --weights, `load_from`, `init_cfg`, `pretrained`, the task's default."""
    cfg, is_timm_backbone = task.cfg, "model_name" in task.config.backbone
    if resumed and resumed.spec:  # the optimizer's groups depend on them, and the default may have changed since
        return InitialWeights(resumed.meta[INITIAL_WEIGHTS_KEY], resumed_origin=resumed.spec.origin)
    source, pretrained = flags.weights or cfg.get("load_from"), cfg.model.get("pretrained")
    init_checkpoint = _get_init_checkpoint(task.config.backbone) or (None if is_timm_backbone else pretrained)
    if init_checkpoint and not source:
        stored = open_model(init_checkpoint) if is_timm_backbone else StoredModel(init_checkpoint, {}, None)
        return InitialWeights(init_checkpoint, stored, is_in_init_cfg=True)
    if not source and pretrained and "://" not in pretrained:  # a library's config names a ResNet by such a URI
        source = pretrained
    if not source and isinstance(backbone_pretrained := task.config.backbone.get("pretrained"), str):
        source = None if "://" in backbone_pretrained else backbone_pretrained
    if not source and not cfg.get("resolved"):
        source = task.training.get_default_weights(flags.data is not None)
    if not source or str(source).lower() == "none":
        return InitialWeights()
    stored = open_model(source)
    return InitialWeights(stored.uri, stored)


def _get_init_checkpoint(config: dict[str, Any]) -> str | None:
    init_cfg = config.get("init_cfg")
    initializers = init_cfg if isinstance(init_cfg, list) else [init_cfg]
    return next(
        (init["checkpoint"] for init in initializers if isinstance(init, dict) and init.get("checkpoint")), None
    )
