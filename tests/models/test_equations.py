"""The optimized form of the network equals the literal equations, and has the documented size."""

import re
from pathlib import Path

import pytest
import reference_network
import timm
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from reference_network import assert_same_outputs_and_gradients, randomize_vectors
from torch.utils.flop_counter import FlopCounterMode

from coatformer.models import VARIANTS, CompositeAttention


@pytest.mark.slow
@given(st.integers(2, 3), st.integers(2, 40), st.integers(1, 6), st.integers(1, 6), st.booleans())
@example(2, 24, 3, 4, True)  # 2 n = c, the last size of one form
@example(2, 23, 3, 4, True)  # and the first of the other
@example(2, 8, 1, 1, False)
def test_attention_equals_the_equations(batch, channels, height, width, training):
    torch.manual_seed(0)
    module = randomize_vectors(CompositeAttention(channels)).train(training)
    x = torch.randn(batch, channels, height, width)
    assert_same_outputs_and_gradients(
        module, lambda x, weights: reference_network.apply_attention(x, weights, training), x
    )


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize("bound", [[0.0] * 4, [0.0, 1e-3, 1.0, 50.0]])
def test_attention_equals_the_equations_for_any_bound(bound, size, has_hook):
    module = randomize_vectors(CompositeAttention(12))
    module.esa.bound.copy_(torch.tensor(bound * 3))
    if has_hook:  # disables the shortcuts
        module.esa.key.register_forward_hook(lambda *_: None)
    x = torch.randn(2, 12, size, size)
    assert_same_outputs_and_gradients(module, lambda x, weights: reference_network.apply_attention(x, weights, True), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bound", [0.0, 1.0])
@pytest.mark.parametrize("size", [2, 12])
def test_attention_gradients_are_accurate_under_autocast(size, bound, dtype):
    module, x = CompositeAttention(16).eval(), torch.randn(4, 16, size, size).to(dtype)
    module.esa.bound.fill_(bound)
    direction, parameters = torch.randn_like(x), list(module.parameters())
    expected = torch.autograd.grad(module(x.float()), parameters, direction.float())
    with torch.autocast("cpu", dtype):
        output = module(x)
    for actual, reference in zip(torch.autograd.grad(output, parameters, direction), expected, strict=True):
        assert (actual - reference).norm() / reference.norm() < 5 * torch.finfo(dtype).eps


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_network_equals_the_equations(training):
    """At this size the first two stages take one form of the attention, and the last two the other."""
    model = randomize_vectors(timm.create_model("coatformer_n", num_classes=7)).train(training)
    assert_same_outputs_and_gradients(
        model,
        lambda x, weights: reference_network.run_network(x, weights, (1, 2, 6, 1), training),
        torch.randn(2, 3, 65, 70),
    )


def count_gmacs(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() / 2e9


@pytest.mark.parametrize(("positions", "matmul_rows"), [(16, 3 * 16 + 64), (400, 400 + 2 * 64)])
def test_attention_takes_the_cheaper_form(positions, matmul_rows):
    module = CompositeAttention(64)
    counted = count_gmacs(lambda: module(torch.randn(1, 64, positions, 1))) * 1e9 / 64**2
    assert matmul_rows <= counted < matmul_rows + 20  # the rest is matrix-vector products


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_documented_counts(name):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    cells = [cell.strip() for cell in re.search(rf"^\| `{name}` \|(.*)\|$", page, re.MULTILINE)[1].split("|")]
    model = timm.create_model(name, device="meta").eval()
    x = torch.empty(1, 3, int(cells[2]), int(cells[2]), device="meta")
    depths = [len(stage.blocks) for stage in model.stages]
    sizes = {key: parameter.numel() / 1e6 for key, parameter in model.named_parameters()}
    without_graphs = sum(size for key, size in sizes.items() if not key.endswith("adjacency"))
    assert cells[:7] == [
        str(model.feature_info[0]["num_chs"]),
        ", ".join(map(str, depths)),
        str(x.shape[-1]),
        f"{sum(sizes.values()):.1f}M",
        f"{without_graphs:.1f}M",
        f"{count_gmacs(lambda: reference_network.run_network(x, model.state_dict(), depths)):.2f}",
        f"{count_gmacs(lambda: model(x)):.2f}",
    ]
