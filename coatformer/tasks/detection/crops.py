"""The objects of a large image, in its crops."""

from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from ...data.objects import encode_rle
from ..crops import Crop

_MIN_VISIBLE_FRACTION = 0.3  # of an object's box. A crop that shows less does not have the object.


def add_objects(crops: list[Crop]) -> None:
    """`crops` are all of one image."""
    source, factor, windows = crops[0].source, crops[0].factor, np.array([crop.box for crop in crops])
    for class_name, annotation in zip(source.classes, source.objects, strict=True):
        box = factor * np.array(annotation["bbox"], float)
        box[2:] += box[:2]
        visible = box.clip(windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]]) - windows[:, [0, 1, 0, 1]]
        areas = (visible[:, 2:] - visible[:, :2]).prod(1)
        fills_crop = areas >= _MIN_VISIBLE_FRACTION * (windows[:, 2:] - windows[:, :2]).prod(1)
        segmentation = annotation.get("segmentation")
        if isinstance(segmentation, dict):
            segmentation = Image.fromarray(rle.decode(encode_rle(segmentation, *source.size)))
        for i in np.flatnonzero(fills_crop | (areas >= _MIN_VISIBLE_FRACTION * (box[2:] - box[:2]).prod())):
            crop, (left, top, right, bottom) = crops[i], visible[i].tolist()
            cropped = annotation | {"bbox": [left, top, right - left, bottom - top]}
            if segmentation:
                cropped["segmentation"] = _crop_segmentation(crop, segmentation)
                encoded = encode_rle(cropped["segmentation"], *crop.size)
                if areas[i] < 0.999 * (box[2:] - box[:2]).prod():  # the part that shows may have a smaller box
                    cropped["bbox"] = rle.toBbox(encoded).tolist()
            if min(cropped["bbox"][2:]) >= 1:
                crop.classes.append(class_name)
                crop.objects.append(cropped)


def _crop_segmentation(crop: Crop, segmentation: Any) -> Any:
    if isinstance(segmentation, list):
        return [[value * crop.factor - crop.box[i % 2] for i, value in enumerate(polygon)] for polygon in segmentation]
    box = [side / crop.factor for side in crop.box]
    encoded = rle.encode(np.asfortranarray(segmentation.transform(crop.size, Image.Transform.EXTENT, box)))
    return encoded | {"counts": encoded["counts"].decode()}
