"""Parameter groups: layer-wise learning-rate decay, and no weight decay on norms, biases, scales and tokens."""

import re
from collections import defaultdict
from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIMIZERS
from timm.optim import param_groups_layer_decay
from torch import nn

from ..errors import UsageError
from ..muon import BatchedMuon

OPTIMIZERS.register_module(module=BatchedMuon)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor(DefaultOptimWrapperConstructor):
    """For a model with a timm network at `backbone.net`. It takes `paramwise_cfg=dict(layer_decay=d)`.

    The heads use the base learning rate, the backbone's last layer d times that, the previous layer d², and so on down
    to the stem. The network's `group_matcher` defines the layers. `head_lr_mult` multiplies the learning rate of all
    parameters outside the network.

    `num_layers`, 6 or 12, counts the layers as ConvNeXt's recipes do, whose values of d assume it: the stem is layer 0,
    the first two stages are 1 and 2, the third is spread over the next `num_layers` - 3, and the fourth comes after it.
    """

    def __init__(self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None) -> None:
        super().__init__(optim_wrapper_cfg, {"layer_decay": 1.0} | dict(paramwise_cfg or {}))
        self.layer_decay = self.paramwise_cfg["layer_decay"]
        self.num_layers = self.paramwise_cfg.get("num_layers")
        self.head_lr_mult = self.paramwise_cfg.get("head_lr_mult", 1.0)
        unknown_keys = self.paramwise_cfg.keys() - {"layer_decay", "num_layers", "head_lr_mult"}
        is_in_range = 0 < self.layer_decay <= 1 and self.head_lr_mult > 0 and self.num_layers in (None, 6, 12)
        if unknown_keys or not is_in_range:
            raise UsageError(
                "paramwise_cfg takes a layer_decay above 0 and up to 1, num_layers of 6 or 12, and a head_lr_mult "
                f"above 0, not {paramwise_cfg}"
            )

    def add_params(self, params: list[dict[str, Any]], module: nn.Module) -> None:
        network: Any = module.get_submodule("backbone.net")
        no_decay_names = network.no_weight_decay() if hasattr(network, "no_weight_decay") else ()
        last_layer_scale = 1.0 if network.num_classes else self.layer_decay  # a classifier's last layer is its head
        layer_groups = param_groups_layer_decay(network, 1.0, no_decay_names, layer_decay=self.layer_decay)
        parameter_settings = {
            p: (last_layer_scale * layer["lr_scale"], bool(layer["weight_decay"]))
            for layer in layer_groups
            for p in layer["params"]
        }
        # Checkpoints index the parameters in this order.
        groups: dict[tuple[float, bool], list[nn.Parameter]] = defaultdict(list)
        for parameter in module.parameters():
            if parameter.requires_grad:
                groups[parameter_settings.get(parameter, (self.head_lr_mult, parameter.ndim > 1))].append(parameter)
        for (scale, has_weight_decay), parameters in sorted(groups.items(), key=lambda group: group[0], reverse=True):
            if self.num_layers and scale != 1 and (layer := self._get_layer_index(network, parameters[0])) is not None:
                scale = self.layer_decay ** (self.num_layers + 1 - layer)
            params.append(
                {"params": parameters, "lr": self.base_lr * scale} | ({} if has_weight_decay else {"weight_decay": 0.0})
            )

    def _get_layer_index(self, network: Any, parameter: nn.Parameter) -> int | None:
        """Return None if the network's modules are not named like a ConvNeXt's."""
        name = next(name for name, other in network.named_parameters() if other is parameter)
        if not (match := re.match(r"stages\.(\d)\.(?:blocks\.(\d+))?", name)):
            return 0 if name.startswith("stem.") and hasattr(network, "stages") else None
        stage, block = int(match[1]), int(match[2] or 0)
        if stage == 2:
            return 3 + block * (self.num_layers - 3) // max(1, len(getattr(network.stages[2], "blocks", ())))
        return self.num_layers if stage > 2 else stage + 1
