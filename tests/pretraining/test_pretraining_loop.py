"""Augmentation on the device, the loss of several teachers, and a whole run."""

from pathlib import Path

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.models._hub import save_for_hf
from torch.nn import functional as F

from coatformer.errors import UsageError
from coatformer.pretraining.augmentation import crop_randomly, mix_images, sample_batch
from coatformer.pretraining.loop import CropSettings, fit_projections
from coatformer.pretraining.loss import FeatureLoss, compute_mean_probabilities, compute_targets, extract_features
from coatformer.pretraining.run import pretrain
from coatformer.pretraining.step import GradientStep
from coatformer.pretraining.student import Student
from coatformer.pretraining.teacher import Teacher

SMALL_NETWORK = dict(width=8, depths=(1, 1, 1, 1))


def save_model(directory, name, num_classes=3, **model_args):
    network = timm.create_model(name, num_classes=num_classes, **model_args)
    save_for_hf(network, directory, model_args=model_args, safe_serialization=True)
    return directory


def create_teachers():
    return [
        Teacher(save_model("first", "test_convnext"), 64, weight=1),
        Teacher(save_model("second", "test_resnet"), 64, weight=3),
        Teacher(save_model("third", "test_vit", num_classes=0), 64, weight=2),
    ]


@given(st.floats(0.1, 1), st.integers(0, 100))
def test_crop_is_an_axis_aligned_box_inside_the_image(min_area, seed):
    torch.manual_seed(seed)
    centers = (torch.arange(64) + 0.5) / 64
    coordinates = torch.stack(torch.meshgrid(centers, centers, indexing="ij")).expand(16, -1, -1, -1)
    crops = crop_randomly(coordinates, 8, min_area)
    for steps in (crops[:, 0].diff(dim=1), crops[:, 1].diff(dim=2)):  # a box that left the image would repeat its edge
        assert (steps - steps.mean((1, 2), keepdim=True)).abs().max() < 0.004
    height, width = 8 * crops[:, 0].diff(dim=1).mean((1, 2)), 8 * crops[:, 1].diff(dim=2).mean((1, 2)).abs()
    assert (height * width).min() > 0.85 * min_area


def test_mixing_changes_the_requested_fraction_of_images():
    pixels = (torch.arange(2000) % 2).float().view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
    is_changed = (mix_images(pixels, 0.6) != pixels).flatten(1).any(1)
    assert is_changed.float().mean().item() == pytest.approx(0.6, abs=0.04)
    assert torch.equal(mix_images(pixels, 0.0), pixels)


def test_loss_and_probabilities_are_weighted_by_teacher():
    teachers, pixels = create_teachers(), torch.rand(2, 3, 64, 64)
    network = timm.create_model("coatformer_n", **SMALL_NETWORK)
    loss, features, targets = FeatureLoss(network, teachers), extract_features(network, pixels), []
    expected = 0
    for index, teacher in enumerate(teachers):
        targets += compute_targets([teacher], pixels)
        for feature_map, target, projection in zip(features, targets[-3:], list(loss)[3 * index :], strict=False):
            prediction = projection.projection(feature_map.permute(0, 2, 3, 1))
            target = F.adaptive_avg_pool2d(target, feature_map.shape[-1]).permute(0, 2, 3, 1)
            expected += teacher.weight * F.smooth_l1_loss(prediction, target)
    torch.testing.assert_close(loss(features, compute_targets(teachers, pixels)), expected)
    first, second = (teacher.net(teacher.normalize_pixels(pixels)).softmax(1) for teacher in teachers[:2])
    torch.testing.assert_close(compute_mean_probabilities(teachers, targets), (first + 3 * second) / 4)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_steps_reduce_the_loss_of_every_student(device):
    teachers, images = create_teachers(), torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8, device=device)
    networks = [timm.create_model("coatformer_n", num_classes=3, **SMALL_NETWORK).to(device) for _ in range(2)]
    students = [Student(network, teachers, 3e-3, 1.0) for network in networks]
    for student in students:
        fit_projections(student, teachers, lambda: sample_batch(images, 4, 64, 0.5, 0.0))
    pixels = sample_batch(images, 4, 64, 0.5, 0.0)
    step = GradientStep(students, teachers, torch.zeros_like(pixels))
    initial_losses = step(pixels).sum(1)
    for _ in range(8):
        for student in students:
            student.update_weights(1.0)
        losses = step(pixels).sum(1)
    assert (losses < 0.9 * initial_losses).all()


@pytest.mark.slow
def test_run_writes_timm_models_and_resumes():
    Path("images").mkdir()
    for index in range(4):
        Image.effect_noise((40, 30), 20 + index).save(f"images/{index}.png")
    students = [save_model("student", "coatformer_n", **SMALL_NETWORK)]
    teachers = {save_model("teacher", "test_convnext"): 1.0}
    crops = [CropSettings(32, 4, 0.5, 0.5), CropSettings(64, 2, 0.5, 0.5)]
    crop_counts = []
    for minutes in (0.001, 0.05):
        pretrain(Path("images"), Path("run"), students, teachers, minutes, crops)
        crop_counts.append(torch.load("run/pretraining.pth")["progress"]["crop_count"])
    assert 0 < crop_counts[0] < crop_counts[1]
    initial, trained = (timm.create_model(f"local-dir:{x}", pretrained=True) for x in ("student", "run/coatformer_n"))
    assert trained.pretrained_cfg["input_size"][-1] == 64
    assert not torch.equal(trained.stem.first.conv.weight, initial.stem.first.conv.weight)
    last_step_state = torch.load("run/pretraining.pth")["students"]["coatformer_n"][0]
    for key, value in trained.state_dict().items():  # includes the BatchNorm statistics of the training crops
        assert torch.equal(value, last_step_state[f"network.{key}"]), key
    with pytest.raises(UsageError, match=r"other teachers.*another --work-dir"):
        pretrain(Path("images"), Path("run"), students, {"teacher": 2.0}, 1, crops)
    with pytest.raises(UsageError, match="--minutes must be positive"):
        pretrain(Path("images"), Path("run"), students, teachers, 0, crops)
    Image.effect_noise((40, 30), 50).save("images/0.png")
    with pytest.raises(UsageError, match=r"other images.*another --work-dir"):
        pretrain(Path("images"), Path("run"), students, teachers, 0.05, crops)
    checkpoint = torch.load("run/pretraining.pth")
    del checkpoint["arguments"]["images"]  # the checkpoints of 0.8.0 have no fingerprint, and resume
    torch.save(checkpoint, "run/pretraining.pth")
    pretrain(Path("images"), Path("run"), students, teachers, 0.05, crops)
    with pytest.raises(UsageError, match="classifiers of the same classes"):
        pretrain(Path("images"), Path("other"), students, {save_model("other", "test_convnext", 5): 1.0}, 1, crops)
