"""A classifier's pre- and post-processing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ...errors import NonFiniteError, UsageError
from ...runtime.arrays import ArrayBackend
from ...weights.center_crop import CenterCropTransform
from ...weights.onnx_network import OnnxNetwork
from ...weights.spec import ModelSpec
from ..base.processing import Processor
from ..prediction import Prediction

_RUNNER_UP_COUNT = 4

Transform = Callable[[Image.Image], np.ndarray]


@dataclass
class ClassificationProcessor(Processor):
    """`network` maps a batch to its `logits`, and to its `embedding` unless it is an ONNX file."""

    spec: ModelSpec
    transform: Transform
    network: Callable[[np.ndarray], dict[str, np.ndarray]]

    max_batch_size = 16

    @classmethod
    def from_onnx(cls, network: OnnxNetwork, spec: ModelSpec) -> "ClassificationProcessor":
        return cls(spec, create_transform(spec, network.path), network.compute_outputs)

    def predict_images(self, images: Sequence[Image.Image]) -> list[Prediction]:
        outputs = self.network(np.stack([self.transform(image) for image in images]))
        if not all(np.isfinite(values).all() for values in outputs.values()):
            raise NonFiniteError
        probabilities = ArrayBackend().compute_softmax(outputs["logits"], 1)
        embeddings = outputs.get("embedding", [None] * len(images))
        return [create_prediction(self.spec, *pair) for pair in zip(probabilities, embeddings, strict=True)]


def create_transform(spec: ModelSpec, source: object) -> CenterCropTransform:
    try:
        return CenterCropTransform(**spec.preprocessing)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(f"the preprocessing of {source} is not valid: {error!r}") from error


def create_prediction(spec: ModelSpec, probabilities: np.ndarray, embedding: np.ndarray | None) -> Prediction:
    names, descriptions, prediction = spec.labels.names, spec.label_descriptions, Prediction(embedding=embedding)
    if not names:
        return prediction

    def create_record(class_index: int) -> dict[str, str | float]:
        name = names[class_index]
        label = {"label": descriptions[name], "synset": name} if descriptions else {"label": name}
        return {**label, "score": float(probabilities[class_index])}

    best, *others = np.argsort(-probabilities, kind="stable")[: 1 + _RUNNER_UP_COUNT].tolist()
    others = [i for i in others if not spec.thresholds or float(probabilities[i]) >= spec.thresholds[i]]
    prediction.records = [{**create_record(best), "runners_up": list(map(create_record, others))}]
    prediction.probabilities = probabilities
    return prediction


ADAPTER = ClassificationProcessor
