"""The Triton kernels compute what the folded PyTorch modules compute, and run only where they apply."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import timm
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

triton = pytest.importorskip("triton")

import triton_cases  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton_cases import CASES, create_module, measure_errors, run_kernels  # noqa: E402

from coatformer.models import triton_dispatch, triton_launch  # noqa: E402
from coatformer.models.folded import FoldedModule  # noqa: E402


@pytest.fixture(scope="module")
def interpreter_errors():
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, triton_cases.__file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "width"), CASES)
def test_interpreted_kernels_equal_the_module_in_float16(interpreter_errors, kind, width):
    assert [error < 0.002 for error in interpreter_errors[f"{kind}-{width}"]] == [True] * len(
        triton_cases.list_sizes(width)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_memory_limit"), [(80, 163 * 1024), (90, 227 * 1024)])
@torch.no_grad()
def test_kernels_compile_without_a_gpu(monkeypatch, capability, shared_memory_limit):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one cache per device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    binaries = {}

    def compile_kernel(kernel, grid, tensors, integers, constants, tiling):
        options = {"grid": grid, "num_warps": tiling.num_warps, "num_stages": tiling.num_stages}
        binaries[kernel.__name__] = kernel.warmup(*tensors, *integers, *constants, *tiling.sizes, **options)

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton_launch, "_launch_kernel", compile_kernel)
    for kind, width in [("encoder", 64), ("mlp", 320), ("attention", 64), ("stem", 3)]:
        run_kernels(create_module(kind, width).bfloat16(), torch.zeros(1, width, 4, 4).bfloat16(), is_large=True)
    assert binaries.keys() == {name for name in vars(triton_launch.kernels) if name.endswith("_kernel")}
    for binary in binaries.values():
        assert f".target sm_{capability}" in binary.asm["ptx"] and binary.asm["cubin"]
        assert binary.metadata.shared <= shared_memory_limit


@pytest.fixture
def kernel(monkeypatch):
    """Replaces the MLP's launcher with PyTorch's operations times `factor`, so that the dispatch runs on a CPU."""
    state = SimpleNamespace(factor=1, shapes=[])

    def run_feed_forward(launcher, module, x):
        state.shapes.append(tuple(x.shape))
        return x + (module.compute_output(x) - x) * state.factor

    monkeypatch.setattr(triton_launch, "_run_feed_forward", run_feed_forward)
    monkeypatch.setattr(triton_dispatch, "is_enabled", lambda _: True)
    return state


@pytest.mark.parametrize("factor", [1, 0.8, float("nan"), "a TypeError"])
@torch.no_grad()
def test_faulty_kernel_is_detected_once_even_with_a_negligible_branch(kernel, caplog, factor):
    module, x = create_module("mlp", 32).half(), torch.randn(1, 32, 4, 4).half()
    module.w2.mul_(1e-3)
    kernel.factor, random_state = factor, torch.get_rng_state()
    for _ in range(2):
        torch.testing.assert_close(triton_dispatch.run_module(module, x), module(x))
    assert kernel.shapes.count(x.shape) == (2 if factor == 1 else 0)
    assert kernel.shapes.count((2, 32, 13, 11)) == (1 if isinstance(factor, str) else 2)  # one verification
    assert caplog.text.count("Not using the Triton kernel of FoldedFeedForward") == (factor != 1)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_pytorch_runs_wherever_a_kernel_would_be_wrong(kernel):
    module, x = create_module("mlp", 32).half(), torch.randn(1, 32, 4, 4).half()
    assert triton_dispatch.run_module(module, x).requires_grad
    module.requires_grad_(False)
    assert triton_dispatch.run_module(module, x.clone().requires_grad_()).requires_grad
    torch.vmap(lambda image: triton_dispatch.run_module(module, image))(x[None])
    with forward_ad.dual_level():
        triton_dispatch.run_module(module, forward_ad.make_dual(x, x))
    with FlopCounterMode(display=False):
        triton_dispatch.run_module(module, x)
    triton_dispatch.run_module(create_module("mlp", 32).requires_grad_(False), x.float())
    with pytest.raises(RuntimeError, match="shapes"):
        triton_dispatch.run_module(module, x[:, :16])
    assert triton_launch.select_launcher(module, x.expand(2**22, -1, -1, -1)) is None  # 2³¹ elements
    assert not kernel.shapes
    triton_dispatch.run_module(module, x)
    assert kernel.shapes


@pytest.mark.parametrize(
    ("capability", "setting", "expected"),
    [((8, 6), "", False), ((8, 6), "0", False), ((8, 6), "1", True), ((9, 0), "", True), ((9, 0), "0", False)],
)
def test_kernels_are_enabled_by_default_only_on_a_timed_gpu(monkeypatch, capability, setting, expected):
    monkeypatch.setenv("COATFORMER_TRITON", setting)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert triton_dispatch.is_enabled.__wrapped__(0) == expected


@pytest.fixture
def _enable_kernels(monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the tile sizes need the shared memory of compute capability 9.0")
    monkeypatch.setattr(triton_dispatch, "is_enabled", lambda _: True)


@pytest.mark.cuda
@pytest.mark.usefixtures("_enable_kernels")
@pytest.mark.parametrize(("kind", "width"), CASES)
def test_kernels_are_as_accurate_as_pytorch_on_a_gpu(kind, width):
    for size, is_large in [((33, 9, 15), True), ((2, 41, 37), False)]:
        error, pytorch_error = measure_errors(kind, width, size, is_large, torch.bfloat16, "cuda")
        assert error <= 1.05 * pytorch_error


@pytest.mark.cuda
@pytest.mark.usefixtures("_enable_kernels")
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float16, True)])
@torch.no_grad()
def test_folded_model_uses_the_kernels_and_follows_its_weights(monkeypatch, caplog, dtype, autocast):
    model = timm.create_model("coatformer_n").eval().cuda()
    folded = timm.utils.reparameterize_model(model).to(torch.float32 if autocast else dtype)
    images = torch.nn.functional.interpolate(torch.randn(5, 3, 20, 20, device="cuda"), (161, 195), mode="bicubic")[1:]
    run_folded = torch.autocast("cuda", dtype, enabled=autocast, cache_enabled=False)(
        lambda: folded(images if autocast else images.to(dtype))
    )
    expected = model(images)
    run_folded()  # the first call verifies each kernel against `compute_output`
    with monkeypatch.context() as patch:
        for subclass in FoldedModule.__subclasses__():
            patch.setattr(subclass, "compute_output", None)
        actual = run_folded()
    with monkeypatch.context() as patch:
        patch.setattr(triton_dispatch, "is_enabled", lambda _: False)
        pytorch_error = (run_folded() - expected).norm()
    assert "Not using" not in caplog.text and actual.dtype == dtype
    assert (actual - expected).norm() < max(1.2 * pytorch_error, 0.01 * expected.norm())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_folded()
    folded.stages[2].blocks[0].ffn.w2.data.neg_()
    graph.replay()
    assert torch.equal(replayed, run_folded()) and not torch.equal(replayed, actual)
