"""A timm network with its head, as the backbone of a classifier or of a distillation's student."""

from typing import Any

from timm.utils import reparameterize_model
from torch import Tensor, nn

from ..weights.checkpoints import extract_backbone
from ..weights.network import create_network
from ..weights.store import StoredModel
from ..weights.strict import adapt_state_dict, load_state_dict_strictly

_CLASS_TOKEN_PREFIX = "head.global_pool."


class WholeNetwork(nn.Module):
    """Its state-dict keys are those of `CoAtFormerBackbone`."""

    def __init__(self, model_name: str, num_classes: int, with_cp: bool = False, **kwargs: Any) -> None:
        super().__init__()
        self.net = create_network(model_name, num_classes=num_classes, **kwargs)
        if with_cp:
            self.net.set_grad_checkpointing()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def load_exact_weights(self, stored: StoredModel) -> None:
        load_state_dict_strictly(self.net, extract_backbone(stored.state_dict)[0], stored.source)

    def load_initial_weights(self, stored: StoredModel, has_same_classes: bool) -> str:
        """Load the compatible weights of any kind of model, and return a log message."""
        state_dict, growth_note = adapt_state_dict(stored, self.net)
        model_state_dict = self.net.state_dict()
        classifiers = self.net.pretrained_cfg["classifier"]
        classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
        skipped_keys = [key for key in model_state_dict if key.rpartition(".")[0] in classifiers]
        if has_same_classes and all(
            key in state_dict and state_dict[key].shape == model_state_dict[key].shape for key in skipped_keys
        ):
            skipped_keys = []
        if extract_backbone(stored.state_dict)[
            1
        ]:  # a detector or a segmenter has none of the layers after the last stage
            last_stage = self.net.feature_info[-1]["module"]
            last_index = max((i for i, key in enumerate(model_state_dict) if key.startswith(last_stage)), default=0)
            skipped_keys = [key for key in list(model_state_dict)[last_index + 1 :] if key not in state_dict]
        allowed_unexpected_keys = [key for key in state_dict if key.rpartition(".")[0] in classifiers]
        # A class token cannot be grown.
        keys = model_state_dict.keys()
        unusable_keys = keys | state_dict.keys() if growth_note else keys ^ state_dict.keys()
        if token_keys := [key for key in unusable_keys if key.startswith(_CLASS_TOKEN_PREFIX)]:
            # The pooling differs, so the head's input features do too.
            skipped_keys = [key for key in keys if key in skipped_keys or key.startswith("head.")]
            allowed_unexpected_keys += token_keys
        return (
            load_state_dict_strictly(self.net, state_dict, stored.source, skipped_keys, allowed_unexpected_keys)
            + growth_note
        )


def fold_backbone(backbone: Any) -> None:
    """Fold a module whose `net` is a timm network in place. Other backbones have other conventions, and stay."""
    if hasattr(getattr(backbone, "net", None), "pretrained_cfg"):
        device = next(backbone.parameters()).device  # some timm models fold into new CPU layers
        reparameterize_model(backbone, inplace=True).to(device).eval()
