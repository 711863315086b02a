"""`benchmark`: what it counts and how it treats the baselines. No test here depends on how long anything takes."""

import copy
import json
import sys

import pytest
import timm
import torch
from matplotlib.colors import TABLEAU_COLORS
from PIL import Image, ImageColor
from reference_network import randomize_vectors
from torch import nn

from coatformer import api
from coatformer.benchmark import timing
from coatformer.benchmark.baseline_folding import fold_network
from coatformer.benchmark.steps import count_macs, create_torch_step
from coatformer.memory import peak_growth
from coatformer.runtime.tables import markdown_table

QUICK = ["--size", "64", "--rounds", "2"]


@pytest.fixture(autouse=True)
def _no_repeats(monkeypatch):
    monkeypatch.setattr(timing, "_MIN_ROUND_SECONDS", 1e-9)


@pytest.mark.slow
def test_json_has_every_case_and_its_figures_agree(cli):
    arguments = ["--size", "64,64x128", "--batch-size", "1", "--batch-size", "2", "--rounds", "2", "--plot", "p/t.png"]
    status, printed, _ = cli("benchmark", "coatformer_n", "test_resnet", *arguments, "--json")
    results = json.loads(printed)["results"]
    assert status == 0 and len({(r["model"], *r["size"], r["batch_size"]) for r in results}) == 8
    for result in results:
        assert result["images_per_second"] == pytest.approx(1e3 * result["batch_size"] / result["latency_ms"])
        achieved = result["gmacs"] * result["images_per_second"]
        assert result["matmul_share"] == pytest.approx(achieved / result["matmul_gmacs_per_second"])
    assert {result["relative_time"] for result in results[::2]} == {1}
    colors = {color[:3] for _, color in Image.open("p/t.png").getcolors(2**24)}
    lines = [ImageColor.getrgb(color) for color in TABLEAU_COLORS.values()]
    assert [color in colors for color in lines[:5]] == [True] * 4 + [False]  # one for each model and batch


def test_steps_are_interleaved_in_rotating_order():
    order = []
    timing.time_interleaved([lambda name=name: order.append(name) for name in "abc"], 3, "cpu")
    assert "".join(order) == "abc" + "abc" + "cab" + "bca"


@pytest.mark.parametrize(
    ("name", "published"), [("resnet18", 1.814), ("convnext_tiny", 4.456), ("deit_tiny_patch16_224", 1.26)]
)
def test_macs_match_torchvision_and_deit(name, published):
    macs = count_macs(timm.create_model(name, device="meta").eval(), torch.empty(2, 3, 224, 224))
    assert macs / 1e9 == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet"])
def test_baselines_are_folded_too_and_compute_the_same(name):
    model, x = randomize_vectors(timm.create_model(name)).eval(), torch.randn(1, 3, 64, 64, dtype=torch.float64)
    fast = fold_network(copy.deepcopy(model), x)
    torch.testing.assert_close(fast(x), model(x))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fast.modules())
    assert not any(key.endswith("gamma") for key in fast.state_dict())


def test_training_step_moves_the_weights():
    model = timm.create_model("test_resnet")
    before = model.fc.weight.clone()
    create_torch_step(model, torch.randn(2, 3, 32, 32), compiled=False, amp=False)()
    assert not torch.equal(model.fc.weight, before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_includes_freed_allocation():
    assert peak_growth(lambda: torch.ones(50_000_000).sum()) == pytest.approx(200e6, rel=0.1)
    assert peak_growth(lambda: None) < 5e6


@pytest.mark.slow
def test_onnx_runtime_a_fixed_size_model_and_training(cli):
    status, printed, _ = cli("benchmark", "test_vit", "--backend", "eager,onnx", *QUICK)
    assert status == 0 and printed.count("`test_vit`") == 2 and " - " not in printed
    inference, training = (
        api.benchmark(["test_resnet"], [64], [2], train=train, rounds=1).results[0] for train in (False, True)
    )
    assert training.gmacs == pytest.approx(3 * inference.gmacs)


@pytest.mark.slow
def test_case_that_cannot_run_is_named_and_the_others_are_timed(cli):
    with open("broken.onnx", "w") as file:
        file.write("not a graph")
    status, printed, error = cli("benchmark", "broken.onnx", "test_resnet", *QUICK, "--json")
    assert status == 2 and "broken.onnx (onnx, 64×64)" in error
    assert [result["latency_ms"] is None for result in json.loads(printed)["results"]] == [False, True]


@pytest.mark.cuda
@pytest.mark.parametrize("train", [False, True])
def test_half_precision_on_a_gpu(train):
    (result,) = api.benchmark(["test_convnext"], [64], [2], ["eager"], train, amp=True, rounds=1).results
    assert result.error is None and result.peak_memory_mb > 0


def test_names_in_a_table_stay_text():
    assert markdown_table(["name", "x"], [["a|`b`\n<c>", "1"]]).splitlines()[2] == r"| `` a\|`b` <c> `` |   1 |"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("coatformer_x", "Did you mean"),
        ("nothing.onnx", "does not exist"),
        ("resnet18 --size big", "such as 800x1344"),
        ("resnet18 --size 100000", "sides from 32"),
        ("resnet18 --batch-size 0", "--batch-size must be"),
        ("resnet18 --backend tvm", "eager, compile, graph, onnx"),
        ("resnet18 --backend graph", "needs a CUDA GPU"),
        ("resnet18 --backend onnx --train", "without --train"),
        ("resnet18 --plot notes.txt", "--plot must"),
    ],
)
def test_invalid_arguments(cli, arguments, message):
    status, _, error = cli("benchmark", *arguments.split())
    assert (status, error.count("\n")) == (2, 1) and message in error
