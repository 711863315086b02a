"""Prediction's preprocessing, against timm's transforms and OpenMMLab's pipelines."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.dataset import pseudo_collate
from mmengine.registry import MODELS, DefaultScope
from PIL import Image
from runs import STORED
from timm.data import create_transform

from coatformer.openmmlab.datasets import ImagePipeline
from coatformer.runtime.arrays import ArrayBackend
from coatformer.runtime.torch_arrays import TorchBackend
from coatformer.tasks.openmmlab_base.processing import ImagePreprocessor
from coatformer.tasks.registry import get_adapter_class
from coatformer.weights.center_crop import CenterCropTransform
from coatformer.weights.store import open_model
from coatformer.weights.templates import create_model_config

IMAGE_SIZES = st.tuples(st.integers(20, 200), st.integers(20, 200))


def create_image(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@given(IMAGE_SIZES, st.sampled_from([32, (3, 41, 41), (3, 33, 48)]), st.sampled_from([None, 0.9, 1.0, 1.15]))
def test_center_crop_equals_timm(crop_mode, image_size, input_size, crop_pct):
    image = create_image(image_size)
    arguments = dict(input_size=input_size, crop_pct=crop_pct, crop_mode=crop_mode, interpolation="bicubic")
    np.testing.assert_array_equal(CenterCropTransform(**arguments)(image), create_transform(**arguments)(image))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mask_rcnn", {}),
        ("mask_rcnn", {"bgr_to_rgb": False, "pad_value": 3, "interpolation": "bicubic"}),
        ("mask_rcnn", {"keep_ratio": False, "mean": None, "std": None}),
        ("mask_rcnn", {"factor": 1.0, "overlap": 16}),
        ("upernet", {}),
        ("upernet", {"test_cfg": {"size_divisor": 24}, "pad_val": 2}),
        ("upernet", {"test_cfg": {"size": [80, 100]}}),
    ],
)
def test_preprocessor_equals_openmmlab_pipeline(kind, changes):
    spec = open_model(STORED / kind).spec
    spec = replace(spec, preprocessing=spec.preprocessing | changes)
    model_class = get_adapter_class(spec.task, "inference")
    with DefaultScope.overwrite_default_scope(model_class.scope):
        data_preprocessor = MODELS.build(create_model_config(spec)["data_preprocessor"])
        pipeline = ImagePipeline(model_class.create_pipeline(spec))

    @settings(max_examples=8)
    @given(IMAGE_SIZES)
    def check_image(size):
        image = create_image(size)
        expected = data_preprocessor(pseudo_collate([pipeline(image)]), False)
        for backend in (ArrayBackend(), TorchBackend(torch.device("cpu"))):
            inputs, metainfo = ImagePreprocessor(spec, backend)(image)
            np.testing.assert_array_equal(inputs, expected["inputs"])
            assert all(metainfo[key] == expected["data_samples"][0].get(key) for key in ("ori_shape", "scale_factor"))

    check_image()
