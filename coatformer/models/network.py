"""The overall architecture (section 3.1 of the paper), with the interface of a timm model."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from timm.layers import calculate_drop_path_rates, get_act_layer, get_device_dtype, get_norm_layer
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ..errors import format_list
from .attention import OPTIONAL_KEY_SUFFIXES
from .blocks import CHOICES, CoAtFormerBlock, Design
from .head import Head
from .layers import ConvNorm, is_foldable
from .plain import is_plain_gelu
from .recompute import run_with_checkpointing

OUTPUT_STRIDES = (8, 16, 32)

LayerFactory = str | Callable[..., nn.Module]

# As in timm's ConvNeXt, these names select the variant that normalizes the channels of (b, c, h, w).
_NORM_NAMES_2D = {name: f"{name}2d" for name in ("layernorm", "rmsnorm", "simplenorm")}


class Stem(nn.Module):
    """The convolutional token embedding: an image → channels-last tokens at stride 4."""

    def __init__(self, in_chans: int, dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.first: Any = ConvNorm(in_chans, dim // 2, 3, stride=2, **factory_kwargs)
        self.second: Any = ConvNorm(dim // 2, dim, 3, stride=2, **factory_kwargs)
        self.act: nn.Module = nn.GELU()

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.first(_to_channels_last(x)))
        # Again, because the memory format of a one-channel image is ambiguous.
        return self.act(self.second(_to_channels_last(x)))

    def fuse(self) -> nn.Module:
        if is_plain_gelu(self.act) and is_foldable(self.first) and is_foldable(self.second):
            self.first, self.second, self.act = self.first.fuse(gelu=True), self.second.fuse(gelu=True), nn.Identity()
        return self


class Stage(nn.Module):
    """A downsampling layer, where the width changes, and the blocks of one resolution.

    With a `dilation` above 1 the stage keeps the resolution. Its convolutions are dilated, so that they read the same
    image coordinates as those of the strided network.
    """

    def __init__(
        self, in_dim: int, dim: int, drop_paths: Sequence[float], dilation: int, design: Design, **factory_kwargs: Any
    ) -> None:
        super().__init__()
        self.grad_checkpointing = False
        stride = 2 if dilation == 1 else 1
        self.downsample = ConvNorm(in_dim, dim, 3, stride, **factory_kwargs) if in_dim != dim else nn.Identity()
        self.blocks = nn.Sequential(*(CoAtFormerBlock(dim, rate, design, **factory_kwargs) for rate in drop_paths))
        if dilation > 1:
            _set_dilation(self.downsample, dilation // 2)  # it reads the previous stage's output
            _set_dilation(self.blocks, dilation)

    def forward(self, x: Tensor) -> Tensor:
        x = self.downsample(x)
        if self.grad_checkpointing and not torch.jit.is_scripting():
            for block in self.blocks:
                x = run_with_checkpointing(block, x)
            return x
        return self.blocks(x)


class CoAtFormer(nn.Module):
    """CoAtFormer: Vision Transformer with Composite Attention (IJCAI 2024).

    Args:
        width: C, the channels of the first stage. Each later stage doubles them and halves the resolution.
        depths: the number of blocks in each stage.
        drop_rate: dropout before the classifier.
        drop_path_rate: stochastic depth of the last block. It rises linearly from 0 in the first.
        output_stride: 8 or 16 stops the halving at that stride, and dilates the later stages. The weights are the same.
        norm_layer: replaces every BatchNorm. A name that timm knows, or a callable that takes the channel count.
        act_layer: replaces every GELU outside the attention. A name that timm knows, or a callable.
        img_size: ignored, because every input size works. Programs that also build transformers pass it.
        design_kwargs: the fields of `Design`, which select the layers of every block.
    """

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        width: int = 64,
        depths: Sequence[int] = (1, 3, 12, 1),
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        output_stride: int = 32,
        norm_layer: LayerFactory | None = None,
        act_layer: LayerFactory | None = None,
        img_size: int | Sequence[int] | None = None,
        **design_kwargs: Any,
    ) -> None:
        super().__init__()
        if not 0 <= drop_path_rate < 1:
            raise ValueError(f"drop_path_rate must be at least 0 and below 1, not {drop_path_rate}")
        if not isinstance(output_stride, int) or output_stride not in OUTPUT_STRIDES:
            raise ValueError(f"output_stride must be one of {OUTPUT_STRIDES}, not {output_stride!r}")
        if unknown := sorted(design_kwargs.keys() - CHOICES.keys()):
            raise TypeError(
                f"CoAtFormer has no keyword {format_list(unknown)}. Those for its blocks are {format_list(CHOICES, 9)}."
            )
        design = Design(**design_kwargs)
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        dims = [width * 2**i for i in range(len(depths))]
        strides = [4 * 2**i for i in range(len(depths))]
        # The default dilates nothing, even in a network of more than four stages.
        dilations = [max(1, stride // output_stride) if output_stride < 32 else 1 for stride in strides]
        drop_paths: list[Any] = calculate_drop_path_rates(drop_path_rate, list(depths), stagewise=True)
        self.in_chans = in_chans
        self.num_classes = num_classes
        self.num_features = dims[-1]
        self.feature_info: list[dict[str, Any]] = [
            {"num_chs": dim, "reduction": strides[i] // dilations[i], "module": f"stages.{i}"}
            for i, dim in enumerate(dims)
        ]

        self.stem = Stem(in_chans, width, **factory_kwargs)
        stages = zip([width, *dims[:-1]], dims, drop_paths, dilations, strict=True)
        self.stages = nn.Sequential(*(Stage(*sizes, design, **factory_kwargs) for sizes in stages))
        self.norm: nn.Module = nn.BatchNorm2d(self.num_features, **factory_kwargs)
        self.head = Head(self.num_features, num_classes, global_pool, drop_rate, **factory_kwargs)
        self.head_hidden_size = self.head.num_features
        self.stem.apply(_init_weights)
        self.stages.apply(_init_weights)
        _replace_layers(self, norm_layer, act_layer, factory_kwargs)
        self.register_load_state_dict_pre_hook(migrate_unbounded_state_dict)

    def forward_features(self, x: Tensor) -> Tensor:
        return self.norm(self.stages(self.stem(x)))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The outputs of the stages in `indices`, after the final features unless `intermediates_only`.

        `norm` applies the final norm to the last stage's output. `stop_early` skips the stages that no index needs.
        """
        if output_fmt != "NCHW":
            raise ValueError("output_fmt must be 'NCHW'")
        take_indices, max_index = feature_take_indices(len(self.stages), indices)
        last = len(self.stages) - 1
        intermediates = []
        x = self.stem(x)
        for i, stage in enumerate(self.stages):
            if i <= max_index or not stop_early:
                x = output = stage(x)
                if i == last and (norm or not intermediates_only):
                    x = self.norm(x)
                if i in take_indices:
                    intermediates.append(x if norm else output)
        if intermediates_only:
            return intermediates
        return x, intermediates

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers that the stages in `indices` do not need, and return those stages' indices."""
        take_indices, max_index = feature_take_indices(len(self.stages), indices)
        shortened = max_index < len(self.stages) - 1
        del self.stages[max_index + 1 :]
        self.num_features = self.feature_info[max_index]["num_chs"]
        if prune_norm or shortened:
            self.norm = nn.Identity()
        if prune_head or shortened:
            self.reset_classifier(0, "")
        return take_indices

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset_classifier(self.num_features, num_classes, global_pool, **get_device_dtype(self))
        self.head_hidden_size = self.head.num_features

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Patterns that sort the parameters into layers: one per stage if `coarse`, otherwise one per block."""
        blocks = [(r"^stages\.(\d+)\.downsample", (0,)), (r"^stages\.(\d+)\.blocks\.(\d+)", None)]
        stages = [(r"^stages\.(\d+)", None)]
        return {"stem": r"^stem", "blocks": [*(stages if coarse else blocks), (r"^norm", (99999,))]}

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        exempt = (".scale", ".global_token", ".token", ".temperature")
        return {name for name, _ in self.named_parameters() if name.endswith(exempt)}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        set_grad_checkpointing(self, enable)


def set_grad_checkpointing(model: nn.Module, enable: bool) -> None:
    """Turn checkpointing on or off in every stage that `model` holds."""
    for module in model.modules():
        if isinstance(module, Stage):
            module.grad_checkpointing = enable


def migrate_unbounded_state_dict(model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook that adds `esa.bound` = 0 to weights of format 1, which had no bounds.

    Such a state dict has every other tensor of the stem and the stages, BatchNorm's statistics among them. With any
    other, a missing key keeps its value.
    """
    tensors = chain(model.named_parameters(), model.named_buffers())
    keys = [prefix + name for name, _ in tensors if name.startswith(("stem", "stages"))]
    bound_keys = [key for key in keys if key.endswith("esa.bound")]
    is_complete = all(key in state_dict or key.endswith(OPTIONAL_KEY_SUFFIXES) for key in keys)
    has_batch_norm = any(key.endswith("running_var") for key in keys)
    if is_complete and has_batch_norm and not any(key in state_dict for key in bound_keys):
        for key in bound_keys:
            state_dict[key] = torch.zeros_like(state_dict[key.removesuffix("bound") + "global_token"])


def _to_channels_last(x: Tensor) -> Tensor:
    """`x.contiguous(memory_format=torch.channels_last)`, which `torch.vmap` does not support."""
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def _replace_layers(model: nn.Module, norm_layer: Any, act_layer: Any, factory_kwargs: dict[str, Any]) -> None:
    """Replace every BatchNorm with `norm_layer` and every GELU with `act_layer`, unless that argument is None."""
    try:
        create_norm, create_act = get_norm_layer(_NORM_NAMES_2D.get(norm_layer, norm_layer)), get_act_layer(act_layer)
    except KeyError as error:
        raise ValueError(f"timm has no norm_layer or act_layer named {error}") from error
    for name, module in list(model.named_modules()):
        if create_norm and isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, create_norm(module.num_features).to(**factory_kwargs))
        elif create_act and isinstance(module, nn.GELU):
            model.set_submodule(name, create_act().to(**factory_kwargs))


def _set_dilation(module: nn.Module, dilation: int) -> None:
    """Applied after construction, because some convolutions are in timm's layers, which accept no dilation."""
    for conv in module.modules():
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
            conv.dilation = conv.padding = (dilation, dilation)


def _init_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.Linear) and not module.weight.is_meta:  # `normal_` is slow there
        # Variance 1 / fan-in keeps each branch's scale at every width. A fixed 0.02 starts narrow stages near zero.
        nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        if module.bias is not None:
            nn.init.zeros_(module.bias)
