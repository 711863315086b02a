"""A segmenter's pre- and post-processing."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ...runtime.arrays import ArrayBackend
from ...weights.onnx_network import OnnxNetwork
from ...weights.spec import ModelSpec
from ..openmmlab_base.processing import ImagePreprocessor, Metainfo, OpenMMLabProcessor
from ..prediction import Prediction
from .logits import LogitDecoder

_SINGLE_CHANNEL_THRESHOLD = 0.3  # mmseg's default for a head with out_channels=1


@dataclass
class SegmentationProcessor(OpenMMLabProcessor):
    """`network` is that of a `LogitDecoder`. `head_threshold` applies if `spec` has no thresholds."""

    align_corners: bool = False
    head_threshold: float = 0.5

    @classmethod
    def from_onnx(cls, network: OnnxNetwork, spec: ModelSpec) -> "SegmentationProcessor":
        backend, run_network = ArrayBackend(), functools.partial(run_exported_segmenter, network)
        return cls(spec, ImagePreprocessor(spec, backend), run_network, spec.tiling, backend, *read_head_settings(spec))

    @staticmethod
    def list_threshold_classes(spec: ModelSpec) -> list[str]:
        return spec.labels.names[1:] if len(spec.labels.names) == 2 else []

    def predict_images(self, images: Sequence[Image.Image]) -> list[Prediction]:
        decoder = LogitDecoder(self.network, self.tiling, self.backend, self.align_corners)
        threshold = self.spec.thresholds[-1] if self.spec.thresholds else self.head_threshold

        def compute_probabilities(image: Image.Image) -> np.ndarray:
            return decoder.compute_probabilities(*self.preprocess_image(image))

        return [
            Prediction(
                classes=self.backend.to_numpy(decoder.predict_classes(*self.preprocess_image(image), threshold)[0]),
                compute_probabilities=functools.partial(compute_probabilities, image),
            )
            for image in images
        ]


def read_head_settings(spec: ModelSpec) -> tuple[bool, float]:
    """Return the decode head's `align_corners`, and its threshold between two classes."""
    head = spec.heads.get("decode_head") or {}
    threshold = head.get("threshold") or _SINGLE_CHANNEL_THRESHOLD if head.get("out_channels") == 1 else 0.5
    return bool(head.get("align_corners")), threshold


def run_exported_segmenter(network: OnnxNetwork, inputs: np.ndarray, metainfo: Metainfo) -> np.ndarray:
    return network.compute_outputs(network.pad_to_static_shape(inputs, metainfo["img_shape"]))["logits"]


ADAPTER = SegmentationProcessor
