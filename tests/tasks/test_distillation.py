"""Photos without labels, any teacher, and the backbone that comes out."""

import shutil
from pathlib import Path

import data_sets
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import SHALLOW, STORED, read_json
from safetensors.torch import load_file
from timm.models._hub import save_for_hf
from torch.nn import functional as F

from coatformer import api
from coatformer.data.loading import read_data_set
from coatformer.engine.recipes import load_recipe
from coatformer.models import VARIANTS
from coatformer.pretraining.teacher import Teacher
from coatformer.tasks.distillation.distiller import Distiller

BACKBONE = "backbone_teacher"
OFFLINE = SHALLOW | {"model.teacher.model_name": BACKBONE, "model.teacher.size": 128}
STUDENT = dict(model_name="coatformer_n", width=8, depths=(1, 1, 1, 1))


@pytest.fixture(autouse=True)
def _save_backbone_teacher(monkeypatch, tmp_path, backbone_teacher):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(backbone_teacher, BACKBONE)


@pytest.fixture(scope="module")
def backbone_teacher(tmp_path_factory):
    """The shipped `n` without its classifier."""
    directory = tmp_path_factory.mktemp("teacher")
    save_for_hf(timm.create_model("coatformer_n", pretrained=True, num_classes=0), directory, safe_serialization=True)
    return directory


def distill(**options):
    settings = dict(data="d", size=32, epochs=2, work_dir="run", cfg_options=OFFLINE) | options
    return api.train("distill_coatformer_n", **settings)


def distiller(mean=(0, 0, 0), std=(1, 1, 1), **options):
    return Distiller(STUDENT, dict(model_name=BACKBONE, size=64), mean, std, **options)


def test_masks_and_evaluation_splits_are_excluded():
    used = ["1.jpg", "a/b/2.png", "train/3.jpg", "test tube/4.jpg", "bullet train/5.jpg"]
    for name in [
        *used,
        "val/6.jpg",
        "coco/val2017/7.jpg",
        "Test_set/cat/8.jpg",
        "ILSVRC2012_img_val/9.jpg",
        "cars_test/10.jpg",
    ]:
        data_sets.write_noise_image(Path("d", name))
    data_sets.write_mask_directories("d/scenes", count=1)
    data_sets.write_noise_image("d/scenes/SegmentationObject/0.png")
    data = read_data_set("d", "distillation")
    assert sorted(data.get_relative_name(sample.path) for sample in data.train + data.val) == sorted(
        [*used, "scenes/images/0.png"]
    )
    assert (len(data.val), data.problems) == (1, [])
    assert "coco/val2017" in "".join(data.notes)


@pytest.mark.parametrize(
    ("name", "size", "maps"),
    [
        ("test_resnet", 64, [4, 2]),
        ("test_convnext", 64, [4, 2]),
        ("test_efficientnet", 64, [4, 2]),
        ("test_vit", 70, [4, 4]),  # rounded to whole patches
    ],
)
def test_teacher_uses_its_own_normalization(name, size, maps):
    network = timm.create_model(name, pretrained_cfg_overlay=dict(mean=(0.1, 0.2, 0.3), std=(0.5, 1, 2))).eval()
    save_for_hf(network, "teacher", safe_serialization=True)
    pixels = torch.rand(2, 3, 64, 64)
    *found, pooled = Teacher("teacher", size)(pixels)
    assert [x.shape[-1] for x in found] == maps
    if name == "test_vit":
        network.set_input_size(img_size=(64, 64))
    images = (pixels - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / torch.tensor([0.5, 1, 2]).view(3, 1, 1)
    torch.testing.assert_close(pooled.flatten(1), network.forward_head(network.forward_features(images), True))


def test_loss_is_smooth_l1_on_standardized_features():
    model, pixels = distiller(mean=(0.5, 0.4, 0.3), std=(0.2, 0.2, 0.2)), torch.rand(4, 3, 64, 64)
    inputs = (pixels - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.2
    expected = 0
    for guess, features, target in zip(model.guesses, model.backbone(inputs), model.teachers[0](pixels), strict=True):
        target = target.permute(0, 2, 3, 1).flatten(0, 2)
        target = (target - target.mean(0)) / (target.var(0, correction=0) + 1e-5).sqrt()
        expected += F.smooth_l1_loss(guess.projection(features.permute(0, 2, 3, 1)).flatten(0, 2), target)
    loss = model(inputs, mode="loss")["loss"]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert {key.partition(".")[0] for key in model.state_dict()} == {"backbone", "guesses"}
    assert not model.train().teachers[0].net.training


def test_cached_batches_are_reused_with_their_targets(monkeypatch):
    monkeypatch.setattr("coatformer.tasks.distillation.distiller._STEPS_BETWEEN_USES", 3)
    model = distiller(uses=1)

    @given(st.integers(1, 5))
    def check(uses):
        model.uses, model.cached_batches = uses, type(model.cached_batches)(maxlen=3 * (uses - 1) + 1)
        seen = []
        for step in range(40):
            image = torch.tensor([[step, -1]])
            images, targets = model._append_cached_batches([image, 2 * image])
            assert torch.equal(targets, 2 * images)
            seen += images.tolist()
        assert (seen.count([20, -1]), seen.count([-1, 20])) == (uses - uses // 2, uses // 2)

    check()


@pytest.mark.slow
def test_last_stage_only_freezes_the_other_stages():
    model, pixels = distiller(last_stage_only=True, uses=2), torch.rand(4, 3, 64, 64)
    before = {key: value.clone() for key, value in model.backbone.net.state_dict().items()}
    model(pixels, mode="loss")["loss"].backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    changed = {key for key, value in model.backbone.net.state_dict().items() if not torch.equal(value, before[key])}
    assert "stages.3.downsample.conv.weight" in changed
    assert all(key.startswith(("stages.3.", "norm.")) for key in changed)
    torch.testing.assert_close(model.cached_batches[0][0], model.eval().backbone(pixels)[0], atol=1e-4, rtol=1e-4)
    assert torch.equal(*model._append_cached_batches(model.cached_batches[0])[0].chunk(2))


def test_batch_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("coatformer.tasks.distillation.distiller._MAX_CACHE_BYTES", 4000)
    model = distiller(uses=2)
    for _ in range(30):
        model._append_cached_batches([torch.zeros(1, 100)])
    assert len(model.cached_batches) == 10


@pytest.mark.slow
def test_distilled_backbone_loads_in_timm_and_other_tasks(cli):
    data_sets.write_class_directories("d", "abc", count=20)
    run = distill(epochs=8, batch_size=8)
    assert run.metrics == read_json("run/metrics.json") and run.metrics["similarity"] > 15
    assert read_json("run/model/config.json")["origin"]["sources"] == timm.list_pretrained("coatformer_n*")
    saved = load_file("run/model/model.safetensors")
    loaded = timm.create_model("local-dir:run/model", pretrained=True).state_dict()
    assert loaded.keys() == saved.keys() and all(torch.equal(loaded[key], saved[key]) for key in saved)

    frozen = SHALLOW | {"optim_wrapper.optimizer.lr": 0.0}
    for kind, data in (("classify", "d"), ("upernet", data_sets.write_mask_directories("masks"))):
        tuned = api.train(f"{kind}_coatformer_n", data=data, weights="run", size=48, epochs=1, cfg_options=frozen)
        (stem,) = [x for key, x in load_file(tuned.folder / "model/model.safetensors").items() if "first.conv" in key]
        assert torch.equal(stem, saved["stem.first.conv.weight"])
    for command in (["test", "run", "--data", "d"], ["predict", BACKBONE, "d", "--out", "out"]):
        status, _, error = cli(*command)
        assert status == 2 and "backbone alone" in error


@pytest.mark.slow
def test_run_with_a_classifier_and_a_backbone_as_teachers():
    data_sets.write_class_directories("d")
    teachers = [dict(model_name=str(STORED / "classify"), size=32), dict(model_name=BACKBONE, size=32, weight=2)]
    run = distill(epochs=1, cfg_options=SHALLOW | {"model.teacher": teachers})
    assert {"similarity", "agreement"} <= run.metrics.keys()
    config = read_json("run/model/config.json")
    assert config["label_names"] == read_json(STORED / "classify/config.json")["label_names"]
    assert timm.list_pretrained("coatformer_n*")[0] in config["origin"]["sources"]
    state_dict = torch.load("run/epoch_1.pth", weights_only=False)["state_dict"]
    assert len({key.split(".")[1] for key in state_dict if key.startswith("guesses.")}) == 6


@pytest.mark.slow
def test_card_omits_the_path_of_a_local_teacher():
    data_sets.write_class_directories("d")
    save_for_hf(timm.create_model(**STUDENT), "secret", safe_serialization=True)
    distill(epochs=1, cfg_options=OFFLINE | {"model.teacher.model_name": "secret"})
    card = Path("run/model/README.md").read_text()
    assert "another program or repository" in card and "secret" not in card


@pytest.mark.slow
def test_run_from_a_classifier_resumes():
    data_sets.write_class_directories("d")
    start = api.train("classify_coatformer_n", data="d", size=32, epochs=1, cfg_options=SHALLOW)
    distill(epochs=1, weights=start.folder)
    distill(resume=True)
    assert "Resuming" in Path("run/train.log").read_text()
    assert read_json("run/model/config.json")["origin"]["start"] == "unnamed"
    with pytest.raises(api.UsageError, match="differs from its run in the teacher"):
        other = {"model.teacher.model_name": str(start.folder), "model.logit_weight": 0}
        distill(epochs=3, resume=True, cfg_options=OFFLINE | other)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_recipe_builds(name):
    model = load_recipe(f"distill_{name}").model
    model.teacher.model_name, model.backbone.device = "coatformer_n", "meta"
    assert model.pop("type") == "Distiller"
    assert Distiller(**model).backbone.net.num_features == 8 * VARIANTS[name]["width"]


@pytest.mark.slow
def test_recipe_reads_imagenet_without_data():
    for split in ("train", "val"):
        data_sets.write_class_directories(f"data/imagenet/{split}")
    assert "similarity" in distill(data=None, epochs=1).metrics
    assert read_json("run/model/config.json")["origin"]["images"] == 10


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (1, {}, "at least 3 different photos"),
        (3, {"model.teacher.model_name": "coatformer_t.untrained"}, "No pretrained weights"),
        (3, {"model.teacher.model_name": "resnet_18"}, "resnet_18 is not"),
        (3, {"model.teacher.name": "resnet18"}, "a teacher has two settings"),
        (3, {"model.uses": 0}, "model.uses"),
        (3, {"model.backbone.in_chans": 1}, "reads every image as RGB"),
    ],
)
@pytest.mark.slow
def test_invalid_option_is_reported(count, options, message):
    data_sets.write_class_directories("d", count=count)
    with pytest.raises(api.UsageError, match=message):
        distill(cfg_options=OFFLINE | options)


@pytest.mark.slow
def test_last_stage_only_in_mixed_precision(monkeypatch):
    monkeypatch.setattr("coatformer.engine.devices.has_cpu_bfloat16", lambda: True)
    settings = {"model.teacher.model_name": str(STORED / "classify"), "model.last_stage_only": True}
    settings |= {"model.backbone.width": 4, "model.backbone.depths": [1, 1, 1, 1], "model.teacher.size": 32}
    options = dict(data=data_sets.write_class_directories("d"), size=32, epochs=1, amp=True, cfg_options=settings)
    assert "similarity" in api.train("distill_coatformer_n", weights=STORED / "backbone", **options).metrics
