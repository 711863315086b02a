"""Inference with a detector in PyTorch."""

import functools
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from ...runtime.torch_arrays import TorchBackend
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ...weights.tiling import Tiling
from ..openmmlab_base.inference import ExportedModel, OpenMMLabModel, PredictFn
from ..openmmlab_base.processing import Metainfo
from ..prediction import Prediction
from .adjustments import optimize_for_cpu, raise_score_threshold
from .masks import keep_masks_in_boxes
from .processing import (
    DEFAULT_THRESHOLD,
    DetectionProcessor,
    create_coco_results,
    create_prediction,
    detect_objects,
    encode_masks,
    run_exported_detector,
)
from .tiles import DetectFn, Instances

__all__ = ["DEFAULT_THRESHOLD", "Detector", "ExportedDetector", "predict_instances", "to_coco_results"]


@MODELS.register_module()
class ExportedDetector(ExportedModel):
    def predict(self, inputs: Tensor, samples: list[Any]) -> list[Any]:
        (sample,) = samples
        instances = run_exported_detector(self.network, inputs.numpy(force=True), sample.metainfo)
        sample.pred_instances = InstanceData(**{key: torch.from_numpy(values) for key, values in instances.items()})
        return samples


class Detector(OpenMMLabModel):
    processor_class = DetectionProcessor
    scope = "mmdet"
    exported_class = ExportedDetector
    final_steps: ClassVar = [
        {"type": "LoadAnnotations", "with_bbox": True},
        {"type": "PackDetInputs", "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")},
    ]

    @classmethod
    def create_model_config(cls, stored: StoredModel) -> dict[str, Any]:
        model_config = super().create_model_config(stored)
        if stored.onnx_path:  # `DetectionConfig.has_masks` looks for this key
            model_config["mask_head"] = bool(stored.require_spec().heads["roi_head"].get("mask_head"))
        return model_config

    @staticmethod
    def create_predict_fn(
        module: Any, tiling: Tiling | None, thresholds: list[float] | None, full_outputs: bool = False
    ) -> PredictFn | None:
        _optimize_detector(module, tiling, thresholds)
        if full_outputs and not (tiling or isinstance(module, ExportedModel)):
            return None
        keep_masks_in_boxes(module)
        return functools.partial(predict_instances, module.predict, tiling)

    @staticmethod
    def create_sample(metainfo: Metainfo) -> Any:
        from mmdet.structures import DetDataSample  # a segmenter needs no mmdet

        return DetDataSample(metainfo=metainfo)

    def create_network(self, thresholds: list[float] | None) -> DetectFn:
        _optimize_detector(self.module, self.tiling, thresholds)
        keep_masks_in_boxes(self.module)
        return functools.partial(_run_detector, self.module.predict)

    @staticmethod
    def convert_output(output: Any, spec: ModelSpec) -> Prediction:
        return create_prediction(_to_numpy(output.pred_instances), spec, output.ori_shape)


def predict_instances(predict_fn: PredictFn, tiling: Tiling | None, inputs: Tensor, samples: list[Any]) -> list[Any]:
    """Predict one image of an evaluation loop with the detector's `predict_fn`, and encode the masks as RLE."""
    (sample,), detect = samples, functools.partial(_run_detector, predict_fn)
    instances = detect_objects(detect, tiling, TorchBackend(inputs.device), inputs, sample.metainfo)
    masks = {"masks": encode_masks(instances, sample.ori_shape)} if "masks" in instances else {}
    sample.pred_instances = InstanceData(**{key: torch.from_numpy(values) for key, values in instances.items()} | masks)
    return samples


def to_coco_results(instances: dict[str, Any], category_ids: list[int]) -> list[dict[str, Any]]:
    """Convert an evaluation loop's `pred_instances` to COCO results, without their `image_id`."""
    return create_coco_results(_to_numpy(instances), category_ids, None)


def _optimize_detector(module: Any, tiling: Tiling | None, thresholds: list[float] | None) -> None:
    optimize_for_cpu(module)
    if thresholds and not tiling:  # in tiles, a low-scoring fragment may complete an object
        raise_score_threshold(module, min(thresholds))


def _run_detector(predict_fn: PredictFn, inputs: Tensor, metainfo: Metainfo) -> Instances:
    return _to_numpy(predict_fn(inputs, [Detector.create_sample(metainfo)])[0].pred_instances)


def _to_numpy(instances: Any) -> Instances:
    """`instances` is mmdet's `pred_instances`, or its dict. Its `masks` may be a list of RLE."""
    fields = {key: instances[key] for key in ("bboxes", "scores", "labels", "masks") if key in instances}
    return {
        key: TorchBackend(values.device).to_numpy(values) if isinstance(values, Tensor) else np.array(values, object)
        for key, values in fields.items()
    }


ADAPTER = Detector
