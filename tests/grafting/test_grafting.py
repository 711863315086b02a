"""A ConvNeXt grafted into a CoAtFormer, alone and as the start of a distillation."""

import shutil
from pathlib import Path

import data_sets
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import NARROW, read_json
from safetensors.torch import load_file
from timm.models._hub import save_for_hf
from torch.nn import functional as F

from coatformer import api
from coatformer.grafting import can_graft, graft
from coatformer.grafting.regression import Ridge, fit_depthwise_filters, sample_patches, sample_rows
from coatformer.tasks.distillation.distiller import Distiller

DONOR = dict(dims=(8, 16, 32, 64), depths=(1, 2, 2, 1), ls_init_value=1.0)
NAMES = ["cat", "dog", "owl"]


def make_images(count):
    """Low-frequency, like natural images, and each with a different mean color."""
    return F.interpolate(torch.randn(count, 3, 3, 3), 64, mode="bicubic") + torch.randn(count, 3, 1, 1)


def create_donor(**options):
    donor = timm.create_model("test_convnext", **DONOR | options).eval().requires_grad_(False)
    for module in donor.modules():  # with timm's initialization the blocks' outputs are negligible
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    return donor


def save_teacher(names=NAMES):
    config = {"label_names": names} if names else {}
    save_for_hf(create_donor(num_classes=len(names)), "teacher", config, DONOR, safe_serialization=True)


def run_distillation(**options):
    overrides = NARROW | {"model.teacher.model_name": "teacher", "model.graft_crops": 16}
    return api.train("distill_coatformer_t", data="d", size=32, work_dir="run", cfg_options=overrides, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("student", "donor", "device"),
    [
        (dict(width=8, depths=(1, 3, 4, 1)), dict(conv_mlp=True), "cpu"),  # deeper than its donor, as T is
        (dict(width=6, depths=(1, 1, 1, 1)), dict(use_grn=True), "cpu"),  # narrower and shallower
        (dict(width=12, depths=(1, 2, 2, 1)), {}, "cpu"),  # wider
        pytest.param(dict(width=8, depths=(1, 2, 2, 1)), {}, "cuda", marks=pytest.mark.cuda),
    ],
)
@torch.no_grad()
def test_grafted_network_approximates_donor_logits(student, donor, device):
    network, donor = timm.create_model("coatformer_n", num_classes=20, **student), create_donor(num_classes=20, **donor)
    network, donor, test_images = network.to(device).eval(), donor.to(device), make_images(64).to(device)
    expected = donor(test_images)

    def compute_r_squared():
        return 1 - (network(test_images) - expected).square().mean() / expected.var(0).mean()

    assert compute_r_squared() < 0.05
    graft(network, donor, make_images(160).to(device))
    assert compute_r_squared() > 0.5


@pytest.mark.slow
def test_can_graft_requires_a_convnext_donor_and_default_blocks():
    def create_student(**design):
        return timm.create_model("coatformer_n", device="meta", **design)

    assert can_graft(create_student(), create_donor())
    assert not can_graft(create_student(), timm.create_model("test_resnet"))
    assert not can_graft(create_student(), create_donor(output_stride=16))
    assert not any(
        can_graft(create_student(**design), create_donor())
        for design in (dict(mixer="conv"), dict(channel_attn="none"))
    )


@given(st.integers(1, 7), st.integers(1, 7))
def test_sampled_patches_reproduce_a_strided_convolution(height, width):
    features, weight = torch.randn(2, 3, height, width), torch.randn(4, 3, 3, 3)
    expected = sample_rows(F.conv2d(features, weight, stride=2, padding=1))
    torch.testing.assert_close(sample_patches(features) @ weight.flatten(1).T, expected)


def test_regression_recovers_known_inputs_and_filters():
    x, weight = torch.randn(4000, 12), torch.randn(3, 2) + 2
    ridge = Ridge(x, x[:, [4, 9]] @ weight.T + 5)
    inputs = ridge.select_inputs(2).sort().values
    assert inputs.tolist() == [4, 9]
    torch.testing.assert_close(ridge.solve(inputs), (weight, torch.full([3], 5.0)), atol=0.02, rtol=0.02)

    features, filters = torch.randn(4, 5, 16, 16), F.normalize(torch.randn(5, 9)).view(5, 1, 3, 3)
    actual = fit_depthwise_filters(features, 7 * F.conv2d(features, filters, padding=1, groups=5))
    torch.testing.assert_close(actual, filters, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_classifier_is_distilled_and_resume_does_not_graft_again():
    data_sets.write_class_directories("d", NAMES[:2], count=8)
    data_sets.write_class_directories("d", ["unsorted"], count=2)
    save_teacher()
    assert {"similarity", "agreement"} <= run_distillation(epochs=1, weights="none").metrics.keys()
    config, expected_state = read_json("run/model/config.json"), load_file("run/model/model.safetensors")
    assert (config["kind"], config["label_names"]) == ("classify", NAMES)
    assert api.Predictor("run")("d/cat/0.png").records[0]["label"] in NAMES
    assert "16 photos have labels" in Path("run/train.log").read_text()

    shutil.rmtree("run/model")  # as if it had been stopped in its first epoch
    for name in ("epoch_1.pth", "metrics.json"):
        Path("run", name).unlink()
    run_distillation(epochs=1, weights="none", resume=True)
    assert Path("run/train.log").read_text().count("Grafting stage 1") == 1
    torch.testing.assert_close(load_file("run/model/model.safetensors"), expected_state)


@pytest.mark.slow
def test_backbone_is_distilled_and_initial_weights_disable_grafting():
    data_sets.write_class_directories("d")
    save_teacher(names=[])
    save_for_hf(timm.create_model("coatformer_t", width=8, depths=(1, 1, 1, 1)), "start", safe_serialization=True)
    assert run_distillation(epochs=1, weights="start/model.safetensors").metrics.keys() == {"similarity"}
    assert read_json("run/model/config.json")["kind"] == "backbone"
    assert "Grafting" not in Path("run/train.log").read_text()


@torch.no_grad()
def test_logit_loss_is_kl_divergence_from_teacher_mixed_with_label():
    save_teacher()
    student, teacher = (
        dict(model_name="coatformer_n", width=8, depths=(1, 1, 1, 1)),
        dict(model_name="teacher", size=64),
    )
    model, pixels = Distiller(student, teacher, (0, 0, 0), (1, 1, 1), logit_weight=1).eval(), torch.rand(2, 3, 64, 64)
    target = model.teachers[0].net(model.teachers[0].normalize_pixels(pixels)).softmax(1)
    target[0] = 0.9 * target[0] + torch.tensor([0, 0, 0.1])
    expected = (target * (target.log() - model.backbone.net(pixels).log_softmax(1))).sum(1).mean()
    losses = []
    for model.logit_weight in (1, 3):
        losses.append(model(pixels, {"label": torch.tensor([2, -1])}, mode="loss")["loss"])
    assert (losses[1] - losses[0]).item() == pytest.approx(2 * expected.item(), abs=1e-5)
