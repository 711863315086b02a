"""`reparameterize_model` gives the literal equations' outputs, with nothing left to fold."""

import data_sets
import pytest
import reference_network
import timm
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from reference_network import randomize_vectors
from runs import NARROW
from timm.models import create_feature_extractor
from timm.utils import reparameterize_model
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from coatformer import api
from coatformer.models import CompositeAttention
from coatformer.models.folded import FoldedAttention
from coatformer.models.layers import Residual

DEPTHS = (1, 1, 2, 1)


def create_small_model(**kwargs):
    return randomize_vectors(timm.create_model("coatformer_n", width=8, depths=DEPTHS, **kwargs)).eval()


@pytest.mark.slow
@given(st.integers(1, 3), st.integers(1, 130), st.integers(1, 130), st.sampled_from([None, False, True]))
@example(2, 830, 850, None)  # the first stage works in chunks, of which the last is shorter
@torch.no_grad()
def test_folded_network_equals_the_equations(batch, height, width, one_matrix):
    model, x = create_small_model(), torch.randn(batch, 3, height, width, dtype=torch.float64)
    folded = reparameterize_model(model)
    for module in folded.modules():
        if isinstance(module, FoldedAttention):
            module.one_matrix = one_matrix
    torch.testing.assert_close(
        folded(x), reference_network.run_network(x, model.state_dict(), DEPTHS), rtol=1e-9, atol=1e-9
    )


def test_folding_keeps_another_padding_mode():
    model, x = create_small_model(), torch.randn(1, 3, 64, 64, dtype=torch.float64)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.padding_mode = "reflect"
    torch.testing.assert_close(reparameterize_model(model)(x), model(x))


def test_only_the_final_norm_is_left_and_the_original_is_untouched():
    model = create_small_model().train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    folded = reparameterize_model(model)
    unfolded = (nn.BatchNorm2d, Residual, CompositeAttention)
    assert [name for name, module in folded.named_modules() if isinstance(module, unfolded)] == ["norm"]
    torch.testing.assert_close(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_features_and_their_gradients_survive_folding_twice():
    model, x = (
        create_small_model(features_only=True),
        torch.randn(2, 3, 70, 50, dtype=torch.float64, requires_grad=True),
    )
    feature_maps = [network(x) for network in (model, reparameterize_model(reparameterize_model(model)))]
    torch.testing.assert_close(*feature_maps)
    torch.testing.assert_close(*(torch.autograd.grad(stages[-1].square().sum(), x) for stages in feature_maps))


@pytest.mark.slow
@torch.no_grad()
def test_folded_network_scripts_traces_and_compiles_whole():
    folded, x = reparameterize_model(create_small_model()), torch.randn(2, 3, 64, 96, dtype=torch.float64)
    expected = folded(x)
    torch.testing.assert_close(torch.jit.script(folded)(x), expected)
    torch.testing.assert_close(create_feature_extractor(folded, {"head.fc": "y"})(x)["y"], expected)
    torch.testing.assert_close(torch.compile(folded, fullgraph=True, backend="aot_eager")(x), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.005), (torch.bfloat16, 0.03)])
@torch.no_grad()
def test_folded_attention_in_half_precision(dtype, tolerance, autocast, device):
    module = FoldedAttention(CompositeAttention(16), torch.ones(16)).to(device)
    x = 3 + 2 * torch.randn(1, 16, 200, 336, device=device)
    expected = module(x)
    with torch.autocast(device, dtype, enabled=autocast):
        actual = (module if autocast else module.to(dtype))(x.to(dtype))
    assert actual.dtype == dtype
    assert (actual - expected).norm() / (expected - x).norm() < tolerance


@pytest.mark.slow
def test_evaluation_and_prediction_fold_automatically():
    data = data_sets.write_class_directories("d")
    run = api.train("classify_coatformer_n", data=data, size=32, epochs=1, cfg_options=NARROW)
    for command in (lambda: api.evaluate(run.folder, data), lambda: api.predict(run.folder, data, "out")):
        called = set()
        with register_module_forward_hook(lambda module, *_, called=called: called.add(type(module))):
            command()
        assert FoldedAttention in called and Residual not in called
