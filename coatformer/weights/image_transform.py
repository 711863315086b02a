"""A classifier's preprocessing in a config's pipeline."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor

from .center_crop import CenterCropTransform
from .spec import CLASSIFIER_PREPROCESSING


class ImageTransform:
    """`timm.data.create_transform(**kwargs)`. With only the keys that a model stores, it is prediction's transform.

    `squash` resizes the image to a square first, so that random crops can cover all of an elongated image.
    """

    def __init__(self, squash: bool = False, **kwargs: Any) -> None:
        is_center_crop = kwargs.keys() <= set(CLASSIFIER_PREPROCESSING)
        self.transform = CenterCropTransform(**kwargs) if is_center_crop else create_transform(**kwargs)
        self.max_squashed_size = 2 * int(np.max(kwargs["input_size"])) if squash else 0

    def transform_image(self, image: Image.Image) -> Tensor:
        if self.max_squashed_size:
            side = min(self.max_squashed_size, max(image.size))
            image = image.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=2)
        return torch.as_tensor(self.transform(image))
