"""A detector's pre- and post-processing."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...data.run_lengths import RLE, encode_mask
from ...runtime.arrays import Array, ArrayBackend, Shape
from ...weights.onnx_network import OnnxNetwork
from ...weights.spec import ModelSpec
from ...weights.tiling import Tiling
from ..openmmlab_base.processing import ImagePreprocessor, Metainfo, OpenMMLabProcessor
from ..prediction import Prediction
from .box_masks import encode_box_mask
from .tiles import DetectFn, Instances, predict_tiles, select_instances, unscale_boxes

DEFAULT_THRESHOLD = 0.5
"""The score threshold of a class for which validation has chosen none."""


class DetectionProcessor(OpenMMLabProcessor):
    """`network` is a `DetectFn`."""

    min_input_size = 64
    default_threshold = DEFAULT_THRESHOLD

    @classmethod
    def from_onnx(cls, network: OnnxNetwork, spec: ModelSpec) -> "DetectionProcessor":
        backend, detect = ArrayBackend(), functools.partial(run_exported_detector, network)
        return cls(spec, ImagePreprocessor(spec, backend), detect, spec.tiling, backend)

    def predict_images(self, images: Sequence[Image.Image]) -> list[Prediction]:
        predictions = []
        for image in images:
            instances = detect_objects(self.network, self.tiling, self.backend, *self.preprocess_image(image))
            predictions.append(create_prediction(instances, self.spec, (image.height, image.width)))
        return predictions


def run_exported_detector(network: OnnxNetwork, inputs: np.ndarray, metainfo: Metainfo) -> Instances:
    outputs = network.compute_outputs(network.pad_to_static_shape(inputs, metainfo["img_shape"]))
    boxes = np.minimum(outputs.pop("boxes"), np.array([*metainfo["img_shape"][::-1]] * 2, np.float32))
    return {"bboxes": unscale_boxes(boxes, metainfo), **outputs}


def detect_objects(
    detect: DetectFn, tiling: Tiling | None, backend: ArrayBackend, inputs: Array, metainfo: Metainfo
) -> Instances:
    return predict_tiles(detect, tiling, backend, inputs, metainfo) if tiling else detect(inputs, metainfo)


def create_prediction(instances: Instances, spec: ModelSpec, shape: Shape) -> Prediction:
    """Apply the thresholds of `spec`. `shape` is the image's."""
    if spec.thresholds:
        is_confident = instances["scores"] >= np.array(spec.thresholds, np.float32)[instances["labels"]]
        instances = select_instances(instances, is_confident)
    names = dict(zip(spec.labels.values or [], spec.labels.names, strict=True))
    results = create_coco_results(instances, list(names), shape)
    return Prediction(
        records=[{"label": names[result["category_id"]], **result} for result in results],
        boxes=instances["bboxes"],
        scores=instances["scores"],
        labels=instances["labels"],
        mask_shape=shape if "masks" in instances else None,
    )


def create_coco_results(instances: Instances, category_ids: list[int], shape: Shape | None) -> list[dict[str, Any]]:
    """The results have no `image_id`. `shape` is as for `encode_masks`."""
    columns = (instances[key].tolist() for key in ("bboxes", "scores", "labels"))
    results = [
        {"category_id": category_ids[label], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True)
    ]
    if "masks" in instances:
        for result, encoded in zip(results, encode_masks(instances, shape), strict=True):
            result["segmentation"] = encoded
    return results


def encode_masks(instances: Mapping[str, np.ndarray], shape: Shape | None) -> list[RLE]:
    """Masks that are RLE already stay. `shape` is the image's, and is needed only for masks within their boxes."""
    masks = instances["masks"]
    if masks.dtype.kind != "f":
        return [mask if isinstance(mask, dict) else encode_mask(mask) for mask in masks]
    assert shape is not None
    return [encode_box_mask(mask, box, shape) for mask, box in zip(masks, instances["bboxes"].tolist(), strict=True)]


ADAPTER = DetectionProcessor
