"""`explain`: the maps equal the equations, and are aligned with the image."""

import json
import shutil
from pathlib import Path

import data_sets
import numpy as np
import pytest
import reference_network
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from runs import NARROW, STORED
from scipy.ndimage import center_of_mass
from torch.nn import functional as F

from coatformer import api
from coatformer.explain.cell_offsets import measure_cell_offsets
from coatformer.explain.explainer import Explanation

WITHOUT_CROPS = {"train_dataloader.dataset.pipeline.0.scale": (0.9, 1.0)}


def draw_square(size, center, color, seed=0, radius=9):
    """A square of one color on gray noise."""
    pixels = np.random.default_rng(seed).integers(110, 146, (size[1], size[0], 3), np.uint8)
    pixels[center[1] - radius : center[1] + radius, center[0] - radius : center[0] + radius] = color
    return Image.fromarray(pixels)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """A classifier that tells red squares from blue ones."""
    root, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for name, color in dict(red=(255, 0, 0), blue=(0, 0, 255)).items():
        (root / "d" / name).mkdir(parents=True)
        for i in range(24):
            draw_square((96, 96), rng.integers(12, 84, 2), color, i).save(root / "d" / name / f"{i}.png")
    options = dict(size=96, epochs=10, work_dir=root / "run", cfg_options=NARROW | WITHOUT_CROPS)
    assert api.train("classify_coatformer_n", data=root / "d", **options).metrics["top1"] > 75
    return root / "run" / "model"


@pytest.mark.slow
def test_maps_equal_equations(squares):
    explainer, image = api.Explainer(squares, "blue"), draw_square((96, 96), (30, 60), (0, 0, 255))
    explanation = explainer(image)
    weights = timm.create_model(f"local-dir:{squares}", pretrained=True).state_dict()
    x = explainer.model.preprocess_images(image)[0].cpu()
    for name in ("stem.first", "stem.second"):
        x = F.gelu(reference_network.apply_downsample(x, reference_network.strip_prefix(weights, name), False))
    for i, maps in enumerate(explanation.stages):
        x = (
            reference_network.apply_downsample(
                x, reference_network.strip_prefix(weights, f"stages.{i}.downsample"), False
            )
            if i
            else x
        )
        block = reference_network.strip_prefix(weights, f"stages.{i}.blocks.0")
        for name, branch in reference_network.BRANCHES.items():
            branch_weights = reference_network.strip_prefix(block, f"{name}.branch")
            if name == "attention":
                z = (
                    reference_network.apply_batch_norm(
                        x, reference_network.strip_prefix(branch_weights, "norm"), False
                    )[0]
                    .flatten(1)
                    .T
                )
                scores = reference_network.compute_esa_scores(z, reference_network.strip_prefix(branch_weights, "esa"))
                np.testing.assert_allclose(maps.spatial_attention, scores.view(1, *x.shape[2:]), atol=1e-5)
                gated = z.numpy() * maps.channel_gates
                np.testing.assert_allclose(
                    gated,
                    reference_network.apply_dca(z, reference_network.strip_prefix(branch_weights, "dca")),
                    atol=1e-4,
                )
            x = x + block[f"{name}.scale"][:, None, None] * branch(x, branch_weights, False)
    # Before average pooling and a linear layer, Grad-CAM's weights are that layer's, through the norm.
    gain = weights["head.fc.weight"][0] * weights["norm.weight"] / (weights["norm.running_var"] + 1e-5).sqrt()
    expected = torch.einsum("chw,c->hw", x[0], gain).relu() / x[0, 0].numel()
    np.testing.assert_allclose(explanation.stages[3].grad_cam, expected, atol=1e-4)
    assert expected.any() and explanation.label == "blue"


def copy_with_crop(model, mode, crop_pct):
    shutil.copytree(model, "model", dirs_exist_ok=True)
    config = json.loads(Path("model/config.json").read_text())
    config["pretrained_cfg"].update(crop_mode=mode, crop_pct=crop_pct)
    data_sets.save_json("model/config.json", config)
    return "model"


@pytest.mark.slow
@pytest.mark.parametrize(("size", "center"), [((400, 200), (150, 140)), ((200, 330), (140, 120))])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_grad_cam_peaks_on_object_for_every_crop_mode(squares, mode, size, center):
    explanation = api.Explainer(copy_with_crop(squares, mode, 0.8), "red")(
        draw_square(size, center, (255, 0, 0), radius=24)
    )
    heatmap = explanation.on_image(explanation.stages[1].grad_cam, 8)
    y, x = np.unravel_index(np.nanargmax(heatmap), heatmap.shape)
    assert heatmap.shape == size[::-1] and max(abs(x - center[0]), abs(y - center[1])) < 40
    assert np.isnan(heatmap[0, 0]) and not np.isnan(heatmap[size[1] // 2, size[0] // 2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["center", "squash", "border", "mask_rcnn", "upernet"])
def test_input_coordinates_map_back_to_image(squares, kind):
    explainer = api.Explainer(STORED / kind if (STORED / kind).exists() else copy_with_crop(squares, kind, 0.9))

    @given(st.integers(150, 400), st.integers(150, 400), st.integers(-40, 40), st.integers(-40, 40))
    def check_mapping(width, height, x_offset, y_offset):
        image, center = Image.new("RGB", (width, height)), (width // 2 + x_offset, height // 2 + y_offset)
        blank = explainer.model.preprocess_images(image)[0]
        image.paste("white", (center[0] - 8, center[1] - 8, center[0] + 8, center[1] + 8))
        inputs, samples = explainer.model.preprocess_images(image)
        box = explainer.adapter.compute_input_box(image, inputs, samples)
        explanation = Explanation([], None, image.size, (inputs.shape[3], inputs.shape[2]), box, {1: 0})
        heatmap = np.nan_to_num(explanation.on_image((inputs - blank)[0, 0].numpy(force=True), 1))
        centroid = [np.average(np.arange(heatmap.shape[1 - axis]) + 0.5, weights=heatmap.sum(axis)) for axis in (0, 1)]
        half_an_input_pixel = 0.5 * (box[2] - box[0]) / inputs.shape[3]
        assert centroid == pytest.approx(center, abs=half_an_input_pixel)

    check_mapping()


@pytest.mark.parametrize("kernel", [[1, 2, 1], [0, 1, 1]])
def test_cell_is_drawn_at_center_of_receptive_field(kernel):
    network = timm.create_model("coatformer_n", width=8, depths=(0, 0, 0)).eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.data = (
                layer.weight.data[..., :1, :1] * torch.tensor(np.outer(kernel, kernel) / sum(kernel) ** 2).float()
            )
    x = torch.zeros(1, 3, 128, 128, requires_grad=True)
    network.forward_features(x)[..., 3, 5].sum().backward()
    cell = np.zeros((8, 8), np.float32)
    cell[3, 5] = 1
    heatmap = Explanation([], None, (128, 128), (128, 128), (0, 0, 128, 128), measure_cell_offsets(network)).on_image(
        cell, 16
    )
    assert center_of_mass(heatmap) == pytest.approx(center_of_mass(x.grad[0, 0].abs().numpy()), abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "cascade_mask_rcnn", "upernet", "backbone"])
def test_command_explains_every_model_kind(cli, kind):
    explanation = api.Explainer(STORED / kind)(STORED / "input.png")
    for stage in explanation.stages:
        assert stage.spatial_attention.sum() == pytest.approx(1, abs=1e-4)
    assert (kind == "backbone") != any(
        stage.grad_cam is not None and stage.grad_cam.any() for stage in explanation.stages
    )

    Path("in").mkdir()
    shutil.copy(STORED / "input.png", "in")
    Path("in/empty.jpg").touch()
    for _ in range(2):  # the second run skips and replaces the first one's figures
        status, printed, error = cli("explain", STORED / kind, "in", "--out", "in")
        assert status == 2 and "Explained 1 " in printed and "empty.jpg" in error
    assert Image.open("in/explanations/input.png.png").width > 1500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_maps"), [({"channel_attn": "none"}, (True, False)), ({"mixer": "conv"}, (False, False))]
)
def test_variant_omits_maps_of_missing_branches(options, expected_maps):
    arguments = dict(width=8, depths=[1, 1, 1, 1], **options)
    model = timm.create_model("coatformer_n", num_classes=2, **arguments)
    timm.models._hub.save_for_hf(model, "model", model_args=arguments, safe_serialization=True)
    stage = api.Explainer("model")(STORED / "input.png").stages[0]
    assert (stage.spatial_attention is not None, stage.channel_gates is not None) == expected_maps
    assert len(api.explain("model", STORED / "input.png", "out").pictures) == 1


@pytest.mark.slow
def test_unsupported_backbone_and_unknown_label_are_usage_errors(cli, squares):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "other", safe_serialization=True)
    for arguments, message in ((["other"], "backbone here is test_resnet"), ([squares, "--label", "x"], "blue, red")):
        status, _, error = cli("explain", *arguments, "--out", "out", "--", STORED / "input.png")
        assert status == 2 and message in error
