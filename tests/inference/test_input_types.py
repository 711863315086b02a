"""`Predictor` gives the same result for each representation of an image."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from runs import STORED
from torchvision.io import decode_image

from coatformer import api

INPUT = STORED / "input.png"


@pytest.fixture(scope="module")
def predictor():
    return api.Predictor(STORED / "classify", device="cpu")


def test_tensors_and_bytes_equal_the_file(predictor):
    tensor, expected = decode_image(str(INPUT)), predictor(INPUT)
    exif, rotated = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.open(INPUT).rotate(90, expand=True).save(rotated, "PNG", exif=exif)
    floats = (tensor / 255).requires_grad_()
    for image in (tensor, floats, tensor.permute(1, 2, 0), INPUT.read_bytes(), rotated.getbuffer()):
        np.testing.assert_array_equal(predictor(image).embedding, expected.embedding)
        assert predictor.draw(image, expected) == predictor.draw(INPUT, expected)


def test_a_batch_tensor_and_a_generator_that_reuses_its_buffer_give_lists(predictor):
    batch = torch.stack([decode_image(str(INPUT)).roll(5 * index, 2) for index in range(18)])

    def generate_frames():
        buffer = np.empty((64, 96, 3), np.uint8)
        for tensor in batch:
            buffer[:] = tensor.permute(1, 2, 0).numpy()
            yield buffer

    expected = [predictor(tensor).embedding for tensor in batch]
    for images in (batch, generate_frames()):
        np.testing.assert_allclose([prediction.embedding for prediction in predictor(images)], expected, atol=1e-4)
    assert predictor(iter([])) == []


@pytest.mark.parametrize(
    ("image", "message"),
    [(b"text", "the image: not in an image format"), ([b""], "image 0"), (-torch.ones(3, 8, 8), "0 to 1"), (7, "int")],
)
def test_an_invalid_image_is_refused(predictor, image, message):
    with pytest.raises(api.UsageError, match=message):
        predictor(image)
