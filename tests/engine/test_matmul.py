"""oneDNN's matmul equals PyTorch's, and applies only to the thread and the duration of a run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coatformer.engine import matmul
from coatformer.models import kernels

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs PyTorch with oneDNN")


@pytest.fixture(autouse=True, scope="module")
def _force_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "is_onednn_faster", lambda: True)
        patch.setattr(matmul, "_MIN_MACS", 1)
        patch.setattr(matmul, "_MIN_OUTPUT_SIZE", 1)
        yield


def count_onednn_calls():
    """In one matmul and its backward pass, which has two more."""
    x = torch.randn(32, 32, requires_grad=True)
    with torch.autograd.profiler.profile() as profile:
        (x @ x).square().sum().backward()
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.function_events)


@given(st.tuples(*[st.sampled_from([1, 16, 33])] * 3), st.tuples(*[st.booleans()] * 3), st.sampled_from([1, 0, -2.5]))
def test_outputs_and_gradients_equal_pytorch(sizes, layout, beta):
    (m, k, n), (transpose_a, transpose_b, matrix_bias) = sizes, layout
    a = torch.randn(k, m).T if transpose_a else torch.randn(m, k)
    b = torch.randn(n, k).T if transpose_b else torch.randn(k, n)
    inputs = [x.requires_grad_() for x in (torch.randn(m, n) if matrix_bias else torch.randn(n), a, b)]

    def compute_results():
        y = torch.addmm(*inputs, beta=beta, alpha=beta or 1) * (a @ b)
        return y, torch.autograd.grad(y.sum(), inputs)

    with matmul.use_fast_matmul():
        actual = compute_results()
    torch.testing.assert_close(actual, compute_results(), atol=1e-3, rtol=1e-4)


def test_other_threads_keep_pytorch_kernels():
    with matmul.use_fast_matmul(), ThreadPoolExecutor(1) as executor:
        assert count_onednn_calls() == 3
        assert executor.submit(count_onednn_calls).result() == 0


def test_dispatcher_is_restored_after_a_failed_run():
    expected = torch._C._dispatch_dump("aten::mm")
    with pytest.raises(KeyError), matmul.use_fast_matmul():
        assert torch._C._dispatch_dump("aten::mm") != expected
        raise KeyError
    assert torch._C._dispatch_dump("aten::mm") == expected


def test_run_is_unaffected_when_a_concurrent_run_ends():
    started, may_end = threading.Event(), threading.Event()

    def run_concurrently():
        with matmul.use_fast_matmul():
            started.set()
            may_end.wait(30)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_concurrently)
        started.wait(30)
        with matmul.use_fast_matmul():
            may_end.set()
            future.result()
            assert count_onednn_calls() == 3
