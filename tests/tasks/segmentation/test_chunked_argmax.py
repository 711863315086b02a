"""`resize_and_argmax`, against interpolation of all logits at once."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from coatformer.runtime.arrays import ArrayBackend
from coatformer.runtime.torch_arrays import TorchBackend
from coatformer.tasks.segmentation.logits import resize_and_argmax


@given(st.integers(1, 7), st.integers(1, 40), st.integers(1, 40), st.integers(1, 3000), st.booleans())
def test_chunked_argmax_equals_full_interpolation(class_count, height, width, max_logit_count, align_corners):
    logits = torch.randn(1, class_count, 5, 6, dtype=torch.float64)
    expected = F.interpolate(logits, (height, width), mode="bilinear", align_corners=align_corners)[0].argmax(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("coatformer.tasks.segmentation.logits._MAX_LOGIT_COUNT", max_logit_count)
        for backend in (ArrayBackend(), TorchBackend(torch.device("cpu"))):
            classes = resize_and_argmax(backend.from_numpy(logits[0].numpy()), (height, width), align_corners, backend)
            assert backend.to_numpy(classes).tolist() == expected.tolist()
