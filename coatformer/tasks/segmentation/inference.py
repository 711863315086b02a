"""Inference with a segmenter in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from torch import Tensor

from ...errors import UsageError
from ...runtime.torch_arrays import TorchBackend
from ...weights.spec import ModelSpec
from ...weights.tiling import Tiling
from ..openmmlab_base.inference import ExportedModel, OpenMMLabModel, PredictFn
from ..openmmlab_base.processing import Metainfo
from ..prediction import Prediction
from .logits import LogitDecoder
from .processing import SegmentationProcessor, read_head_settings, run_exported_segmenter


@MODELS.register_module()
class ExportedSegmenter(ExportedModel):
    @property
    def align_corners(self) -> bool:
        return read_head_settings(self.network.spec)[0]

    @property
    def out_channels(self) -> int:
        return self.network.session.get_outputs()[0].shape[1]

    def inference(self, inputs: Tensor, metas: list[Metainfo]) -> Tensor:
        logits = run_exported_segmenter(self.network, inputs.numpy(force=True), metas[0])
        return torch.from_numpy(logits).to(inputs.device)

    def predict(self, inputs: Tensor, samples: list[Any]) -> list[Any]:
        return predict_classes(self, None, read_head_settings(self.network.spec)[1], inputs, samples)


class Segmenter(OpenMMLabModel):
    processor_class = SegmentationProcessor
    scope = "mmseg"
    exported_class = ExportedSegmenter
    final_steps: ClassVar = [{"type": "LoadAnnotations"}, {"type": "PackSegInputs"}]

    @staticmethod
    def create_predict_fn(
        module: Any, tiling: Tiling | None, thresholds: list[float] | None, full_outputs: bool = False
    ) -> PredictFn | None:
        if module.out_channels == 1 and tiling:
            raise UsageError("a head with out_channels=1 cannot predict in tiles. Set it to 2, or pass --size.")
        if 1 < module.out_channels <= 256 and (tiling or thresholds or not full_outputs):
            return functools.partial(predict_classes, module, tiling, thresholds[1] if thresholds else 0.5)
        return None

    @staticmethod
    def create_sample(metainfo: Metainfo) -> Any:
        from mmseg.structures import SegDataSample  # a detector needs no mmseg

        return SegDataSample(metainfo=metainfo)

    def create_network(self, thresholds: list[float] | None) -> Callable[[Tensor, Metainfo], Tensor]:
        return functools.partial(_compute_logits, self.module)

    def create_processor(self, spec: ModelSpec) -> SegmentationProcessor:
        processor: Any = super().create_processor(spec)
        processor.align_corners = self.module.align_corners
        if self.module.out_channels == 1:
            processor.head_threshold = self.module.decode_head.threshold
        return processor

    @staticmethod
    def convert_output(output: Any, spec: ModelSpec) -> Prediction:
        return Prediction(classes=output.pred_sem_seg.data[0].numpy(force=True).astype(np.uint8, copy=False))


def predict_classes(
    module: Any, tiling: Tiling | None, threshold: float, inputs: Tensor, samples: list[Any]
) -> list[Any]:
    """Predict one image of an evaluation loop. With two classes, its sample also gets their `margin`."""
    (sample,), network = samples, functools.partial(_compute_logits, module)
    decoder = LogitDecoder(network, tiling, TorchBackend(inputs.device), module.align_corners)
    classes, margin = decoder.predict_classes(inputs, sample.metainfo, threshold)
    sample.pred_sem_seg = PixelData(data=classes[None])
    if margin is not None:
        sample.margin = PixelData(data=margin[None])
    return samples


def _compute_logits(module: Any, inputs: Tensor, metainfo: Metainfo) -> Tensor:
    return module.inference(inputs, [metainfo]).float()


ADAPTER = Segmenter
