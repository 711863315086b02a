"""`output_stride=8` and `16`: the same weights, at a higher resolution."""

import pytest
import timm
import torch
from timm.utils import reparameterize_model
from torch.nn import functional as F

from coatformer.models.growth import can_grow, grow_state_dict
from coatformer.models.layers import Residual

REDUCTIONS = {8: [4, 8, 8, 8], 16: [4, 8, 16, 16], 32: [4, 8, 16, 32]}


def create_model(**options):
    """In evaluation mode, with branches as strong as their shortcuts, so that an error in any of them shows."""
    model = timm.create_model("coatformer_n", **{"width": 8, "depths": (1, 1, 1, 1)} | options).eval()
    for module in model.modules():
        if isinstance(module, Residual):
            torch.nn.init.ones_(module.scale)
    return model


def disable_global_pooling(model):
    """Attention and squeeze-and-excite see more positions on a finer map, so they give slightly other values."""
    for name, parameter in model.named_parameters():
        if name.endswith(("attention.scale", "xcit.layer.gamma1", "excite.fc2.weight")):
            torch.nn.init.zeros_(parameter)
    return model


@pytest.mark.parametrize("output_stride", [8, 16])
@pytest.mark.parametrize("design", [{}, {"mixer": "conv"}, {"mixer": "xcit"}, {"encoder": "mbconv"}], ids=str)
@torch.no_grad()
def test_without_attention_the_subsampled_maps_are_the_strided_networks(design, output_stride):
    strided = disable_global_pooling(create_model(features_only=True, **design)).double()
    dilated = create_model(features_only=True, output_stride=output_stride, **design).double()
    dilated.load_state_dict(strided.state_dict())
    x = torch.randn(1, 3, 97, 75, dtype=torch.float64)
    steps = [coarse // fine for coarse, fine in zip(REDUCTIONS[32], REDUCTIONS[output_stride], strict=True)]
    subsampled = [maps[..., ::step, ::step] for maps, step in zip(dilated(x), steps, strict=True)]
    torch.testing.assert_close(subsampled, strided(x))


@pytest.mark.parametrize("output_stride", REDUCTIONS)
@torch.no_grad()
def test_feature_info_describes_the_maps(output_stride):
    model = create_model(features_only=True, output_stride=output_stride)
    assert model.feature_info.reduction() == REDUCTIONS[output_stride]
    sizes = [(1, 8 * 2**i, -(-65 // r), -(-33 // r)) for i, r in enumerate(REDUCTIONS[output_stride])]
    assert [maps.shape for maps in model(torch.randn(1, 3, 65, 33))] == sizes


def test_by_default_every_stage_halves_the_resolution():
    model = create_model(depths=(1, 1, 1, 1, 1), features_only=True)
    assert [maps.shape[-1] for maps in model(torch.randn(1, 3, 64, 64))] == [16, 8, 4, 2, 1]
    assert model.feature_info.reduction() == [4, 8, 16, 32, 64]


@pytest.mark.parametrize("output_stride", [0, 4, 12, 64, 16.0, "16"])
def test_other_values_are_rejected(output_stride):
    with pytest.raises(ValueError, match=r"output_stride must be one of \(8, 16, 32\)"):
        create_model(output_stride=output_stride)


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_weights_give_nearly_the_same_maps():
    x = F.interpolate(torch.randn(1, 3, 8, 8), 128, mode="bicubic")
    strided, dilated = (
        timm.create_model("coatformer_n", pretrained=True, output_stride=stride).eval() for stride in (32, 8)
    )
    torch.testing.assert_close(dilated.state_dict(), strided.state_dict(), rtol=0, atol=0)
    expected, actual = strided.forward_features(x), dilated.forward_features(x)[..., ::4, ::4]
    assert (actual - expected).norm() / expected.norm() < 0.2  # with the strides removed and no dilation, 0.8


@pytest.mark.parametrize("design", [{}, {"encoder": "mbconv", "mixer": "xcit"}], ids=str)
@torch.no_grad()
def test_folding_keeps_the_dilation(design):
    model, x = create_model(features_only=True, output_stride=8, **design).double(), torch.randn(1, 3, 64, 48).double()
    torch.testing.assert_close(reparameterize_model(model)(x), model(x))


@pytest.mark.slow
def test_torchscript_keeps_the_dilation():
    model, x = create_model(features_only=True, output_stride=8), torch.randn(1, 3, 64, 48)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.slow
def test_fx_keeps_the_dilation():
    model, x = create_model(output_stride=8), torch.randn(1, 3, 64, 48)
    traced = timm.models.FeatureGraphNet(model, out_indices=(0, 1, 2, 3))
    torch.testing.assert_close(traced(x), model.forward_intermediates(x, intermediates_only=True))


@pytest.mark.slow
def test_export_serves_another_size():
    model, size = create_model(features_only=True, output_stride=8, depths=(0, 0, 0, 1)), torch.export.Dim.DYNAMIC
    program = torch.export.export(model, (torch.randn(1, 3, 64, 64),), dynamic_shapes=({2: size, 3: size},))
    x = torch.randn(1, 3, 72, 100)
    torch.testing.assert_close(program.module()(x), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_grown_network_predicts_the_same():
    small, large = create_model(output_stride=8), create_model(output_stride=8, width=12, depths=(1, 1, 2, 1))
    assert can_grow(small.state_dict(), large)
    large.load_state_dict(grow_state_dict(small.state_dict(), large))
    x = torch.randn(1, 3, 64, 48)
    torch.testing.assert_close(large(x), small(x), rtol=1e-4, atol=1e-4)
