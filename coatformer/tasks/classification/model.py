"""The classifiers that mmengine's Runner trains and evaluates."""

from typing import Any

import torch
from mmengine.device import get_device
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from timm.data import Mixup
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import Tensor

from ...weights.onnx_network import OnnxNetwork
from ..whole_network import WholeNetwork
from .inference import compute_logits_and_embeddings


@MODELS.register_module()
class TimmClassifier(BaseModel):
    """Image classification with timm's mixup and losses.

    Args:
        backbone: `model_name`, `with_cp`, and arguments for `timm.create_model`.
        mixup: arguments for `timm.data.Mixup`, or None for neither mixup nor CutMix.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        num_classes: int,
        label_smoothing: float = 0.0,
        mixup: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.backbone = WholeNetwork(num_classes=num_classes, **backbone)
        self.mixup = Mixup(**mixup, label_smoothing=label_smoothing, num_classes=num_classes) if mixup else None
        self.loss = SoftTargetCrossEntropy() if mixup else LabelSmoothingCrossEntropy(label_smoothing)

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor") -> Any:
        if mode == "predict":
            logits, embeddings = compute_logits_and_embeddings(self.backbone, inputs)
            pairs = zip(logits.float().softmax(1), embeddings, strict=True)
            return [{"scores": scores, "embedding": embedding} for scores, embedding in pairs]
        if mode != "loss":
            return self.backbone(inputs)
        targets = data_samples["label"]
        if self.mixup:
            if len(inputs) % 2:  # timm mixes images in pairs
                inputs, targets = torch.cat([inputs, inputs[:1]]), torch.cat([targets, targets[:1]])
            inputs, targets = self.mixup(inputs, targets)
        return {"loss": self.loss(self.backbone(inputs), targets)}


@MODELS.register_module()
class ExportedClassifier(BaseModel):
    def __init__(self, file: str, **_: Any) -> None:
        super().__init__()
        self.network = OnnxNetwork(file, None if get_device() == "cuda" else "cpu")

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "predict") -> Any:
        logits = self.network.compute_outputs(inputs.numpy(force=True))["logits"]
        return [{"scores": scores} for scores in torch.from_numpy(logits).softmax(1)]
