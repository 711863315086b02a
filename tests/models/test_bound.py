"""The spatial attention is bounded, and weights that were stored without the bound give the same outputs as before."""

from pathlib import Path

import pytest
import reference_network
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import STORED, read_json
from safetensors.torch import load_file

from coatformer.models import EfficientSpatialAttention
from coatformer.weights.store import open_model, save_model_directory

TINY = dict(width=8, depths=(1, 1, 2, 1))


def get_bounds(model):
    return [buffer for name, buffer in model.named_buffers() if name.endswith("bound")]


@given(st.integers(2, 64), st.integers(1, 300), st.floats(-3, 6))
def test_no_position_dominates_the_softmax_and_the_context_is_bounded(channels, positions, exponent):
    torch.manual_seed(0)
    esa, z = EfficientSpatialAttention(channels), torch.randn(2, positions, channels)
    z[:, 0] *= 10**exponent
    with torch.no_grad():
        esa.global_token.mul_(100)
        esa.key.weight.mul_(100)
    scores = esa.compute_scores(z)
    assert (scores.amax(1) / scores.amin(1)).max() <= torch.e**4 * 1.001
    assert esa.compute_context(z).square().mean(1).max() <= 1.001


@pytest.mark.parametrize("folded", [False, True])
@torch.no_grad()
def test_activations_grow_no_faster_than_the_input(folded):
    model, x = timm.create_model("coatformer_n", **TINY).eval(), torch.randn(2, 3, 64, 64)
    model = timm.utils.reparameterize_model(model) if folded else model
    sizes = [model.forward_features(scale * x).abs().max() / scale for scale in (10, 1e3, 1e6)]
    assert sizes[1] < 2 * sizes[0] and sizes[2] < 2 * sizes[0]


@torch.no_grad()
def test_half_precision_does_not_overflow_on_large_values():
    esa, z = EfficientSpatialAttention(16), 1000 * torch.randn(1, 50, 16)
    expected = esa.compute_context(z)
    torch.testing.assert_close(esa.half().compute_context(z.half()).float(), expected, atol=0.01, rtol=0.01)


@torch.no_grad()
def test_complete_state_dict_without_the_bound_gives_the_unbounded_equations():
    model, x = timm.create_model("coatformer_n", **TINY).double().eval(), 3 * torch.randn(2, 3, 64, 64).double()
    with_bound = model(x)
    state_dict = {key: value for key, value in model.state_dict().items() if not key.endswith(".bound")}
    model.load_state_dict(state_dict)
    torch.testing.assert_close(model(x), reference_network.run_network(x, state_dict, TINY["depths"]))
    assert not torch.allclose(model(x), with_bound, atol=1e-3)

    saved_again = timm.create_model("coatformer_n", **TINY).double().eval()
    saved_again.load_state_dict(model.state_dict())
    torch.testing.assert_close(timm.utils.reparameterize_model(saved_again)(x), model(x))


@pytest.mark.slow
@torch.no_grad()
def test_transformers_reads_directories_with_and_without_the_bound():
    from transformers import AutoModel

    stored = open_model(STORED / "backbone")
    bounded = timm.create_model(stored.spec.architecture, num_classes=0, **stored.spec.model_args)
    save_model_directory(Path("new"), stored.spec, bounded.state_dict(), {})
    x = torch.randn(1, 3, 64, 64)
    for directory in (STORED / "backbone", "new"):
        expected = timm.create_model(f"local-dir:{directory}", pretrained=True).eval().forward_features(x)
        torch.testing.assert_close(AutoModel.from_pretrained(directory)(x).last_hidden_state, expected)


@torch.no_grad()
def test_every_timm_loader_migrates_format_1():
    directory, x = STORED / "classify", torch.randn(1, 3, 64, 64)
    config, weights_path = read_json(directory, "config.json"), directory / "model.safetensors"
    state_dict, kwargs = load_file(weights_path), dict(config["model_args"], num_classes=config["num_classes"])
    assert not any(key.endswith("bound") for key in state_dict)
    models = [
        timm.create_model("coatformer_n", **kwargs),
        timm.create_model("coatformer_n", checkpoint_path=weights_path, **kwargs),
        timm.create_model(f"local-dir:{directory}", pretrained=True),
    ]
    models[0].load_state_dict(state_dict)
    for model in models:
        torch.testing.assert_close(model.eval()(x), reference_network.run_network(x, state_dict, kwargs["depths"]))
    new_head = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=9)
    assert not any(bound.any() for bound in get_bounds(new_head) + get_bounds(models[2]))


@pytest.mark.parametrize("feature_cls", [None, "dict", "hook", "getter"])
def test_feature_extractors_inside_another_model_migrate_format_1(feature_cls):
    model = torch.nn.Sequential(timm.create_model("coatformer_n", features_only=True, feature_cls=feature_cls, **TINY))
    model.load_state_dict({key: value for key, value in model.state_dict().items() if not key.endswith("bound")})
    assert [bound.any() for bound in get_bounds(model)] == [False] * 5


@pytest.mark.parametrize("suffix", ["stages.0.blocks.0.attention.branch.esa.bound", ("bound", "running_var")])
def test_missing_bounds_keep_their_values_in_any_other_state_dict(suffix):
    model = timm.create_model("coatformer_n", **TINY)
    state_dict = {key: value for key, value in model.state_dict().items() if not key.endswith(suffix)}
    missing_keys = model.load_state_dict(state_dict, strict=False).missing_keys
    assert set(missing_keys) == model.state_dict().keys() - state_dict.keys()
    assert [bound.eq(1).all() for bound in get_bounds(model)] == [True] * 5
