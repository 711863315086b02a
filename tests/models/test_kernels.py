"""oneDNN's operators compute what PyTorch's public ones compute, and a folded model stays an ordinary module."""

import copy
import pickle

import pytest
import timm
import torch
from reference_network import randomize_vectors

from coatformer.benchmark.baseline_kernels import convert_to_folded_kernels
from coatformer.models import kernels

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs PyTorch with oneDNN")


@pytest.fixture(autouse=True, scope="module")
def _use_onednn_on_any_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "is_onednn_faster", lambda: True)
        patch.setattr(kernels, "_MIN_ONEDNN_MACS", 1)
        yield


def list_operators(function):
    with torch.profiler.profile() as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.slow
@torch.no_grad()
def test_folded_model_copies_pickles_and_follows_new_weights():
    original, other = (timm.create_model("coatformer_n", width=16, depths=(1, 1, 1, 1)).eval() for _ in range(2))
    folded, x = timm.utils.reparameterize_model(original), torch.randn(2, 3, 70, 90)
    assert {"mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"} <= list_operators(lambda: folded(x))
    for model in (folded, copy.deepcopy(folded), pickle.loads(pickle.dumps(folded)), torch.jit.script(folded)):
        torch.testing.assert_close(model(x), original(x), atol=1e-4, rtol=1e-4)
    folded.load_state_dict(timm.utils.reparameterize_model(other).state_dict())
    torch.testing.assert_close(folded(x), other(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(folded.double()(x.double()), other.double()(x.double()), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"in_chans": 1}, {"output_stride": 8}, {"encoder": "mbconv", "mixer": "xcit"}])
@torch.no_grad()
def test_packed_weights_serve_every_size_and_precision(options):
    original = randomize_vectors(timm.create_model("coatformer_n", width=16, depths=(1, 1, 1, 1), **options)).eval()
    folded = timm.utils.reparameterize_model(copy.deepcopy(original).float())
    for batch, height, width in [(1, 1, 1), (3, 130, 75), (1, 32, 200)]:
        x = torch.randn(batch, original.in_chans, height, width)
        expected = original(x.double()).float()
        torch.testing.assert_close(folded(x), expected, atol=1e-4, rtol=1e-4)
        with torch.autocast("cpu", torch.bfloat16):
            assert (folded(x) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("fused", [False, True])
def test_packed_weights_follow_an_optimizer_step(fused):
    model = timm.utils.reparameterize_model(timm.create_model("coatformer_n", width=16, depths=(1,)).eval())
    optimizer, x = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused), torch.randn(2, 3, 32, 32)
    model(x).square().sum().backward()
    with torch.no_grad():
        before = model(x)
        optimizer.step()
        actual = model(x)
    assert not torch.allclose(actual, before, atol=1e-2)
    torch.testing.assert_close(actual, model(x), atol=1e-4, rtol=1e-4)  # with gradients, nothing is packed


@pytest.mark.parametrize("name", ["_linear_pointwise", "_convolution_pointwise", "_reorder_linear_weight"])
def test_changed_private_operator_is_detected(monkeypatch, name):
    assert kernels.has_onednn_operators()
    monkeypatch.setattr(torch.ops.mkldnn, name, torch.ops.aten.relu)
    assert not kernels.has_onednn_operators()


@pytest.mark.parametrize("name", ["convnext_tiny", "swin_tiny_patch4_window7_224"])
@torch.no_grad()
def test_baselines_compute_the_same_on_onednn(name):
    original, x = timm.create_model(name, depths=(1, 1, 1, 1)).eval(), torch.randn(1, 3, 224, 224)
    converted = convert_to_folded_kernels(copy.deepcopy(original))
    torch.testing.assert_close(converted(x), original(x), atol=1e-4, rtol=1e-4)
    assert not {"aten::addmm", "aten::gelu", "aten::conv2d"} & list_operators(lambda: converted(x))
