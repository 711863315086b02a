"""Inference with a timm network. It needs only PyTorch and timm."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...runtime.torch_arrays import TorchBackend
from ...weights.network import has_fixed_size
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ..base.inference import InferenceModel
from ..prediction import Prediction
from ..whole_network import WholeNetwork, fold_backbone
from .processing import ClassificationProcessor, Transform, create_prediction, create_transform


class Classifier(InferenceModel):
    """`module` is a `WholeNetwork`. Without classes, it returns only embeddings."""

    processor_class = ClassificationProcessor
    max_batch_size = ClassificationProcessor.max_batch_size

    def __init__(self, spec: ModelSpec, module: Any, transform: Transform) -> None:
        super().__init__(spec, module)
        self.transform = transform

    @classmethod
    def build(cls, stored: StoredModel, input_spec: ModelSpec, device: torch.device) -> "Classifier":
        transform, model_args = create_transform(input_spec, stored.source), dict(input_spec.model_args)
        if has_fixed_size(input_spec.architecture) and input_spec.size != stored.require_spec().size:
            model_args.setdefault("img_size", input_spec.size)
        network = WholeNetwork(input_spec.architecture, len(input_spec.labels.names), **model_args)
        return cls(stored.require_spec(), network, transform)

    @property
    def backbone(self) -> Any:
        return self.module

    @property
    def has_fixed_size(self) -> bool:
        return has_fixed_size(self.spec.architecture)

    def load_weights(self, stored: StoredModel, device: torch.device) -> None:
        self.module.load_exact_weights(stored)
        self.module.to(device).eval()
        self.backend = TorchBackend(device)

    def create_processor(self, spec: ModelSpec) -> ClassificationProcessor:
        fold_backbone(self.module)
        return ClassificationProcessor(spec, self.transform, self._run_network)

    def preprocess_images(self, *images: Image.Image) -> tuple[Tensor, Any]:
        return self.backend.from_numpy(np.stack([self.transform(image) for image in images])), None

    @staticmethod
    def convert_output(output: Any, spec: ModelSpec) -> Prediction:
        arrays = {key: values.float().numpy(force=True) for key, values in output.items()}
        return create_prediction(spec, arrays["scores"], arrays.get("embedding"))

    @torch.no_grad()
    def _run_network(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        logits, embeddings = compute_logits_and_embeddings(self.module, self.backend.from_numpy(inputs))
        return {"logits": self.backend.to_numpy(logits), "embedding": self.backend.to_numpy(embeddings)}


def compute_logits_and_embeddings(module: WholeNetwork, inputs: Tensor) -> tuple[Tensor, Tensor]:
    features = module.net.forward_features(inputs)
    return module.net.forward_head(features), module.net.forward_head(features, pre_logits=True).flatten(1)


ADAPTER = Classifier
