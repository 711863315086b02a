"""The weights in the package, the runs that start from them, and the cards."""

import re
import subprocess
import sys
from pathlib import Path

import data_sets
import pytest
import timm
import torch
from huggingface_hub import ModelCard
from runs import TOOLS, read_json
from safetensors.torch import load_file, save
from timm.data import ImageNetInfo
from timm.models._hub import save_for_hf

from coatformer import api
from coatformer.data.description import Labels
from coatformer.explain.explainer import Explainer
from coatformer.models import VARIANTS
from coatformer.models.packing import pack, unpack
from coatformer.tasks.loading import load_task
from coatformer.training.initial_weights import resolve_initial_weights
from coatformer.training.options import TrainingOptions
from coatformer.weights import hub
from coatformer.weights.store import StoredModel, open_model

SHIPPED = timm.get_pretrained_cfg("coatformer_n")
NAME = f"coatformer_n.{SHIPPED.tag}"


@pytest.mark.parametrize(("name", "limit"), [("coatformer_n", 6_000_000), ("coatformer_t", 27_000_000)])
def test_bundled_file_is_small_and_complete(name, limit):
    file = Path(timm.get_pretrained_cfg(name).file)
    assert file.parent.samefile(TOOLS.parent / "coatformer/models") and file.stat().st_size <= limit
    state, expected = open_model(file).state_dict, timm.create_model(name, device="meta").state_dict()
    assert {key: (x.shape, x.dtype) for key, x in state.items()} == {k: (x.shape, x.dtype) for k, x in expected.items()}


def test_every_bundled_file_has_a_tag():
    named = {Path(timm.get_pretrained_cfg(name).file).resolve() for name in timm.list_pretrained("coatformer*")}
    assert {path.resolve() for path in (TOOLS.parent / "coatformer").rglob("*.safetensors")} == named


def test_pack_unpack_round_trip():
    sizes = torch.logspace(-9, 6, 64).view(-1, 1, 1, 1) * torch.logspace(-2, 0, 32).view(-1, 1, 1)
    rows = torch.randn(64, 32, 3, 3) * sizes
    rows[0] = rows[:, 0] = 0
    exact = {"norm.running_var": torch.tensor([1e-9, 1.0]), "scale": torch.full([2], 1e-7), "bias": torch.tensor([1e6])}
    state = exact | {"conv": rows, "norm.weight": torch.rand(8) + 1, "count": torch.tensor(3)}
    packed = pack(state)
    assert (packed["conv"].dtype, packed["norm.weight"].dtype) == (torch.int8, torch.float16)
    again = unpack(packed)
    assert again.keys() == state.keys() and all(torch.equal(again[key], x) for key, x in exact.items())
    assert ((again["conv"] - rows).abs() <= sizes / 30).all()
    with pytest.raises(ValueError, match="bias is not finite"):
        pack({"bias": torch.tensor([torch.nan])})


@pytest.mark.parametrize(
    ("name", "options", "outputs"),
    [
        ("coatformer_n", {}, 1000),
        ("coatformer_n", {"num_classes": 7}, 7),
        ("coatformer_n", {"num_classes": 0}, 256),
    ],
)
def test_pretrained_loads_every_tensor_whatever_the_head(name, options, outputs):
    model = timm.create_model(name, pretrained=True, **options).eval()
    own, stored = model.state_dict(), unpack(load_file(timm.get_pretrained_cfg(name).file))
    assert all(torch.equal(own[key], x) for key, x in stored.items() if not (options and key.startswith("head.")))
    assert model(torch.randn(1, 3, 64, 64)).shape == (1, outputs)


@pytest.mark.slow
def test_grown_s_is_published_with_the_logits_of_t(monkeypatch):
    x = torch.randn(1, 3, 64, 64)
    expected = timm.create_model("coatformer_t", pretrained=True).eval()(x)

    def upload(folder, *_):
        assert {x.dtype for x in load_file(folder / "model.safetensors").values()} == {torch.float32, torch.int64}
        assert "no more accurate until they are trained" in (folder / "README.md").read_text()
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        torch.testing.assert_close(model(x), expected, atol=0.01, rtol=0)
        return model.pretrained_cfg["label_descriptions"]["n01440764"]

    monkeypatch.setattr(hub, "upload", upload)
    assert api.publish("coatformer_s", "me/model") == "tench, Tinca tinca"


@pytest.mark.parametrize("name", ["coatformer_s", "coatformer_b", "coatformer_l"])
def test_larger_sizes_use_the_file_of_t(name):
    known, t = timm.get_pretrained_cfg(name), timm.get_pretrained_cfg("coatformer_t")
    assert (known.file, known.input_size, known.crop_pct) == (t.file, t.input_size, t.crop_pct)
    assert "grown" in known.description and known.license == "research-only"


@pytest.mark.slow
def test_t_predicts_imagenet_labels(shared):
    photos = sorted((shared / "imagenet-val").glob("*/*.JPEG"))[::23]
    records = api.predict("coatformer_t", photos, "results").records
    assert sum(record["synset"] == Path(record["file"]).parent.name for record in records) >= 0.3 * len(photos)
    words = ImageNetInfo().label_descriptions(as_dict=True)
    assert all(guess["label"] == words[guess["synset"]] for r in records for guess in (r, *r["runners_up"]))


@pytest.mark.slow
def test_imagenet_classes_have_ids_and_descriptions():
    data = Path(data_sets.write_class_directories("d", count=2))
    for folder, name in zip(sorted(data.iterdir()), ImageNetInfo().label_names(), strict=False):
        folder.rename(data / name)
    assert "top1" in api.evaluate("coatformer_n", data).metrics
    explainer = Explainer("coatformer_n", "Tinca tinca")
    assert explainer(next((data / "n01440764").iterdir())).label == "tench"
    with pytest.raises(api.UsageError, match=r"several.*n02012849"):
        Explainer("coatformer_n", "crane")


def test_a_model_of_some_wordnet_ids_keeps_its_names():
    spec = open_model("coatformer_n").spec
    spec.labels = Labels(spec.labels.names[:10])
    assert spec.get_caption("n01440764") == "n01440764" and "label_descriptions" not in spec.to_json()


@pytest.mark.parametrize(
    ("recipe", "own_data", "start"),
    [
        ("mask_rcnn_coatformer_t", False, "coatformer_t"),
        ("upernet_coatformer_l", False, "coatformer_l"),
        ("distill_coatformer_s", True, "coatformer_s"),
        ("classify_coatformer_b", True, "coatformer_b"),
        ("classify_coatformer_n", False, "coatformer_n"),
        ("classify_coatformer_t", False, None),
        ("classify_coatformer_l_in22k", False, None),
        ("classify_coatformer_l_384", False, "work_dirs/classify_coatformer_l_in22k"),
    ],
)
def test_only_the_papers_imagenet_runs_start_from_random_weights(recipe, own_data, start, monkeypatch):
    monkeypatch.setattr(
        "coatformer.training.initial_weights.open_model", lambda name: StoredModel(name, {}, None, uri=name)
    )
    assert (
        resolve_initial_weights(load_task(recipe), TrainingOptions(data="d" if own_data else None), None).uri == start
    )


@pytest.mark.parametrize(("weights", "start"), [("none", None), ("coatformer_n", NAME)])
@pytest.mark.slow
def test_resumed_run_and_saved_config_keep_the_initial_weights(weights, start):
    options = dict(data=data_sets.write_class_directories("d"), size=32, work_dir="run")
    api.train("classify_coatformer_n", weights=weights, epochs=1, **options)
    api.train("classify_coatformer_n", resume=True, epochs=2, **options)
    assert resolve_initial_weights(load_task("run/config.py"), TrainingOptions(), None).uri == start


def test_pretrained_with_features_only_and_other_channels():
    whole, grey = timm.create_model("coatformer_n", pretrained=True).eval(), torch.randn(1, 1, 64, 80)
    expected = whole.forward_intermediates(grey.expand(-1, 3, -1, -1), intermediates_only=True)
    features = timm.create_model("coatformer_n", pretrained=True, features_only=True, in_chans=1).eval()
    torch.testing.assert_close(features(grey), expected, atol=1e-3, rtol=1e-3)
    many = timm.create_model("coatformer_n", pretrained=True, in_chans=13).eval()
    assert many(torch.randn(1, 13, 32, 32)).isfinite().all()


@pytest.mark.parametrize(
    ("name", "depths"),
    [("coatformer_n", (1, 2, 8, 1)), ("coatformer_n", (1, 2, 5, 1)), ("coatformer_s", (1, 3, 13, 1))],
)
def test_pretrained_weights_never_fill_part_of_another_network(name, depths):
    with pytest.raises(RuntimeError, match=r"do not fit.*stages\.2\.blocks"):
        timm.create_model(name, pretrained=True, num_classes=3, depths=depths, device="meta")


@pytest.mark.parametrize("name", [f"{name}.untrained" for name in VARIANTS])
def test_pretrained_without_weights_says_how_to_get_some(name):
    with pytest.raises(RuntimeError, match=f"No pretrained weights exist for {name}.*distill_{name[:12]} "):
        timm.create_model(name, pretrained=True, device="meta")


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "upernet"])
@pytest.mark.slow
def test_n_recipes_load_the_weights_and_inherit_their_terms(kind):
    data = data_sets.write_data_set_for_recipe(kind, "d")
    options = dict(data=data, size=64, epochs=1, cfg_options={"optim_wrapper.optimizer.lr": 0.0})
    run = api.train(f"{kind}_coatformer_n", **options)
    saved = {
        key.removeprefix("backbone.net."): x for key, x in load_file(run.folder / "model/model.safetensors").items()
    }
    weights = {key: x for key, x in unpack(load_file(SHIPPED.file)).items() if re.fullmatch(r"st.*\.weight", key)}
    assert all(torch.equal(saved[key], x) for key, x in weights.items())

    second = api.train(f"{kind}_coatformer_n", weights=run.folder, work_dir="second", **options)
    assert read_json(second.folder, "model/config.json")["origin"]["sources"] == [NAME]
    card = ModelCard.load(second.folder / "model/README.md")
    assert f"`{NAME}`: research-only" in card.text
    assert (card.data.license, card.data.license_name) == ("other", "research-only")
    assert all(f"| {score:.1f} |" in card.text for score in second.metrics.values())


def test_directory_saved_by_timm_keeps_the_terms():
    save_for_hf(timm.create_model("coatformer_n", pretrained=True, num_classes=2), "saved", safe_serialization=True)
    assert open_model("saved").sources == [NAME]


@pytest.mark.slow
def test_pack_weights_script():
    subprocess.run([sys.executable, TOOLS / "pack_weights.py", "coatformer_n", "packed.safetensors"], check=True)
    assert Path("packed.safetensors").read_bytes() == save(pack(open_model("coatformer_n").state_dict))


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_card_matches_the_model(name):
    card, known = ModelCard.load(TOOLS.parent / "model_cards" / f"{name}.md"), timm.get_pretrained_cfg(name)
    model = timm.create_model(name, num_classes=0, device="meta")
    assert (card.data.library_name, card.data.pipeline_tag) == ("timm", "image-classification")
    assert (card.data.license_name or card.data.license) == known.license
    assert f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.1f}M parameters" in card.text
    assert known.tag in card.text
