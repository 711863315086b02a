"""Any pretrained timm model, as a source of distillation targets."""

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn import functional as F

from ..errors import UsageError
from ..weights.checkpoints import extract_backbone
from ..weights.network import create_network, has_fixed_size
from ..weights.store import open_model
from ..weights.strict import load_state_dict_strictly

_MIDDLE_DEPTH_FRACTION = 0.65  # locates the middle feature map of an isotropic network
_STUDENT_MIDDLE_STRIDE = 16


class Teacher:
    """A frozen network. It is no `nn.Module`, which keeps it out of the checkpoints, the optimizer and DDP.

    Args:
        model_name: a MODEL in timm's format, with or without a classifier.
        size: the input size, which is rounded to a multiple of the last stride.
        weight: its factor in the loss, and in the mean of the teachers' class probabilities.
        match_student_grid: read `size` as the student's, and give a vision transformer one patch for each position
            of the student's third stage.
    """

    def __init__(self, model_name: str, size: int, weight: float = 1.0, match_student_grid: bool = False) -> None:
        if not (isinstance(weight, int | float) and weight > 0):
            raise UsageError(f"the weight of the teacher {model_name} must be above 0, not {weight}")
        stored = open_model(model_name)
        spec = stored.require_spec()
        if not spec.is_timm:
            raise UsageError(f"the teacher {model_name} is a {spec.task} model. It must be a classifier or a backbone.")
        self.weight, self.class_names = weight, spec.labels.names
        self.name, self.sources = stored.name, stored.sources
        self.net = create_network(spec.architecture, num_classes=len(self.class_names), **spec.model_args)
        load_state_dict_strictly(self.net, extract_backbone(stored.state_dict)[0], stored.source)
        self.mean = torch.tensor(spec.preprocessing.get("mean", IMAGENET_DEFAULT_MEAN)).view(-1, 1, 1)
        self.std = torch.tensor(spec.preprocessing.get("std", IMAGENET_DEFAULT_STD)).view(-1, 1, 1)

        strides = [layer["reduction"] for layer in self.net.feature_info]
        self.out_indices = _select_out_indices(strides)
        self.is_isotropic = len(set(strides)) == 1
        divisor = _STUDENT_MIDDLE_STRIDE if match_student_grid and self.is_isotropic else strides[-1]
        self.size = max(1, round(size / divisor)) * strides[-1]
        if has_fixed_size(spec.architecture) and hasattr(self.net, "set_input_size"):
            self.net.set_input_size(img_size=(self.size, self.size))
        elif has_fixed_size(spec.architecture):
            self.size = spec.preprocessing["input_size"][-1]
        self.net.eval().requires_grad_(False)
        try:
            self.channels = [features.shape[1] for features in self(torch.zeros(1, 3, 8, 8))]
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"the teacher {model_name} does not run at model.teacher.size={size}: {error}") from error

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> list[Tensor]:
        """RGB from 0 to 1 → a middle feature map, the last one, and the pooled features as a map of 1×1."""
        self.to(pixels.device)
        if pixels.shape[-2:] != (self.size, self.size):
            pixels = F.interpolate(pixels, self.size, mode="bicubic", antialias=True)
        images = self.normalize_pixels(pixels).to(self._get_dtype(), memory_format=torch.channels_last)
        # A vision transformer's final norm fits each of its layers.
        final, feature_maps = self.net.forward_intermediates(images, indices=self.out_indices, norm=self.is_isotropic)
        pooled = self.net.forward_head(final, pre_logits=True).reshape(len(images), -1, 1, 1)
        return [*feature_maps, pooled]

    @torch.no_grad()
    def compute_probabilities(self, pooled: Tensor) -> Tensor:
        """The class probabilities, (b, classes), from the pooled features. Of DeiT's two heads, the first one's."""
        head = self.net.get_classifier()
        head = head[0] if isinstance(head, tuple) else head
        return head(pooled if isinstance(head, torch.nn.Conv2d) else pooled.flatten(1)).flatten(1).float().softmax(1)

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def to(self, device: torch.device) -> None:
        if self.mean.device != device:
            self.net, self.mean, self.std = (value.to(device) for value in (self.net, self.mean, self.std))

    def _get_dtype(self) -> torch.dtype:
        return next(self.net.parameters()).dtype


def _select_out_indices(strides: list[int]) -> list[int]:
    """The last layer, and before it the last one of a finer resolution, or else one in the middle."""
    finer = [index for index, stride in enumerate(strides) if stride < strides[-1]]
    return [finer[-1] if finer else round(_MIDDLE_DEPTH_FRACTION * len(strides)) - 1, len(strides) - 1]
