"""The dataset and the transforms that saved configs name."""

import pickle
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from mmengine.dataset import BaseDataset, Compose
from mmengine.registry import DATASETS, TRANSFORMS
from PIL import Image

from ..data.description import Labels, Pixels
from ..data.images import read_image
from ..data.masks import read_mask
from ..weights.image_transform import ImageTransform
from ..weights.tiling import scale_size

Results = dict[str, Any]

ANNOTATION_LOADERS = ("LoadAnnotations", "LoadMask")


@DATASETS.register_module()
class ListedImages(BaseDataset):
    """The samples in `ann_file`, a JSON file in OpenMMLab's annotation format."""

    def _serialize_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Omit mmengine's garbage collection, which takes a second once the libraries are loaded."""
        entries = [pickle.dumps(entry) for entry in self.data_list]
        self.data_list.clear()
        return np.frombuffer(b"".join(entries), np.uint8), np.cumsum([len(entry) for entry in entries], dtype=np.int64)


@TRANSFORMS.register_module()
class TimmTransform(ImageTransform):
    """Read an image and apply an `ImageTransform` to it."""

    def __call__(self, results: Results) -> Results:
        return {"inputs": self.transform_image(_pop_image(results)), "data_samples": results}


@TRANSFORMS.register_module()
class LoadUprightImage:
    """mmcv's `LoadImageFromFile` with `read_image` as the decoder. The result is BGR, as OpenMMLab expects."""

    def __init__(self, to_float32: bool = False) -> None:
        self.dtype = np.float32 if to_float32 else np.uint8

    def __call__(self, results: Results) -> Results:
        pixels = cv2.cvtColor(np.asarray(_pop_image(results)), cv2.COLOR_RGB2BGR).astype(self.dtype, copy=False)
        return results | {"img": pixels, "img_shape": pixels.shape[:2], "ori_shape": pixels.shape[:2]}


@TRANSFORMS.register_module()
class LoadMask:
    """Read a mask in which class i has the value `values[i]`. Any other value is unlabeled."""

    def __init__(self, values: list[int], colour: bool = False) -> None:
        self.labels = Labels([], values, colour_masks=colour)

    def __call__(self, results: Results) -> Results:
        if "seg_map_path" not in results:  # mmseg's inference functions run the whole test pipeline
            return results
        labels = replace(self.labels, colour_masks=results.get("colour", self.labels.colour_masks))
        mask = read_mask(results["seg_map_path"], labels, results.get("mask_values"))
        return results | {"gt_seg_map": mask, "seg_fields": ["gt_seg_map"]}


@TRANSFORMS.register_module()
class ResizeForTiles:
    """Resize by `factor`. It replaces a `Resize` and keeps its keys: the short side of `scale` is the tile size."""

    def __init__(self, factor: float, **_: Any) -> None:
        self.factor = factor

    def __call__(self, results: Results) -> Results:
        height, width = results["img"].shape[:2]
        size = scale_size((width, height), self.factor)
        image = cv2.resize(results["img"], size, interpolation=cv2.INTER_AREA)
        return results | {"img": image, "img_shape": size[::-1], "scale_factor": (size[0] / width, size[1] / height)}


class ImagePipeline:
    """A test pipeline without its annotation steps, applied to a decoded RGB image."""

    def __init__(self, steps: list[Results]) -> None:
        self.compose = Compose(replace_image_loader([step for step in steps if step["type"] not in ANNOTATION_LOADERS]))

    def __call__(self, image: Image.Image) -> Results:
        return self.compose({"image": image, "img_path": "", "img_id": 0})


def replace_image_loader(pipeline: list[Results]) -> list[Results]:
    """Return `pipeline` with `LoadUprightImage` in place of each `LoadImageFromFile` that has default arguments.

    Configs keep the original type, because mmdet's and mmseg's inferencers search for it.
    """

    def replace_step(step: Results) -> Results:
        kwargs = {key: value for key, value in step.items() if key not in ("type", "_scope_") and value is not None}
        is_default_loader = step["type"] == "LoadImageFromFile" and set(kwargs) <= {"to_float32"}
        return {"type": "LoadUprightImage", **kwargs} if is_default_loader else step

    return [replace_step(step) for step in pipeline]


def _pop_image(results: Results) -> Image.Image:
    """Return the image that the caller has already decoded, or else read `img_path`."""
    pixels = Pixels(**results.pop("pixels", {}))
    return results.pop("image", None) or read_image(results["img_path"], pixels)
