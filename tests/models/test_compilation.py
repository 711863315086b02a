"""`compile_blocks` computes what the eager model computes, with one graph per stage."""

import copy
import pickle

import pytest
import timm
import torch
from timm.layers import DropPath
from torch import nn

from coatformer.models.compilation import TensorDropPath, compile_blocks


class CountingBackend:
    """A `torch.compile` backend that runs the traced graphs as they are."""

    def __init__(self):
        self.graph_count = self.call_count = 0

    def __call__(self, graph, example_inputs):
        self.graph_count += 1

        def run_graph(*args):
            self.call_count += 1
            return graph(*args)

        return run_graph


def create_model(depths=(3,), **kwargs):
    return timm.create_model("coatformer_n", width=16, depths=depths, num_classes=4, **kwargs)


def compute_gradients(model, batches):
    model.zero_grad()
    for x in batches:
        model(x).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


@pytest.mark.slow
def test_blocks_share_one_static_and_one_dynamic_graph():
    backend = CountingBackend()
    model = compile_blocks(create_model(drop_path_rate=0.3), backend=backend, fullgraph=True)
    graph_counts = []
    for shape in [(2, 3, 32, 32), (2, 3, 32, 32), (2, 3, 48, 32), (3, 3, 40, 56), (2, 3, 32, 32)]:
        model(torch.randn(shape))
        graph_counts.append(backend.graph_count)
    assert graph_counts == [1, 1, 2, 2, 2]
    assert backend.call_count == 5 * 3


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_and_statistics_equal_the_eager_model(checkpointing):
    expected = create_model(depths=(2,))
    actual = compile_blocks(copy.deepcopy(expected), dynamic=True, backend="eager", fullgraph=True)
    actual.set_grad_checkpointing(checkpointing)
    batches = [torch.randn(2, 3, 32, 40), torch.randn(3, 3, 48, 32)]
    torch.testing.assert_close(compute_gradients(actual, batches), compute_gradients(expected, batches))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_copies_inference_and_frozen_blocks_run_eagerly():
    backend, original, x = CountingBackend(), create_model(drop_path_rate=0.3).eval(), torch.randn(2, 3, 32, 32)
    model = compile_blocks(copy.deepcopy(original), backend=backend)
    assert [name for name, _ in model.named_buffers()] == [name for name, _ in original.named_buffers()]
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        compute_gradients(duplicate, [x])
        torch.testing.assert_close(duplicate(x), original(x))
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.no_grad():
        torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(model.requires_grad_(False)(x), original(x))
    assert backend.graph_count == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_other_model", "call_count"),
    [
        (lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=3), 3),
        (lambda: timm.models.convnext.ConvNeXtStage(3, 8, depth=3, norm_layer=nn.BatchNorm2d, conv_mlp=True), 3),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), 1),
    ],
    ids=["vit", "convnext", "without_blocks"],
)
def test_other_models_compile_to_one_graph(create_other_model, call_count):
    backend, expected, x = CountingBackend(), create_other_model(), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(compile_blocks(copy.deepcopy(expected), backend=backend)(x), expected(x))
    assert (backend.graph_count, backend.call_count) == (1, call_count)


def test_tensor_drop_path_follows_drop_prob():
    drop_path, x = DropPath(0.2), torch.ones(4000, 2, dtype=torch.float64)
    TensorDropPath.convert_module(drop_path, x.device)
    assert drop_path.bfloat16()(x).unique().tolist() == [0, 1.25]
    drop_path.drop_prob = 0.75
    y = drop_path(x)
    assert y.unique().tolist() == [0, 4] and torch.equal(y[:, 0], y[:, 1])
    assert y.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.cuda
def test_cuda_graphs_give_the_eager_gradients_with_accumulation_and_a_frozen_stage():
    expected = create_model(depths=(1, 2)).cuda()
    for frozen in (expected.stem, expected.stages[0]):
        frozen.requires_grad_(False)
    actual = compile_blocks(copy.deepcopy(expected))
    for batch_count in (1, 1, 1, 3, 2, 1):  # warm-up, recording and replays
        batches = torch.randn(batch_count, 4, 3, 64, 64, device="cuda")
        reference = compute_gradients(expected, batches)
        assert (compute_gradients(actual, batches) - reference).norm() < 0.01 * reference.norm()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-3, rtol=1e-2)


@pytest.mark.slow
def test_hook_inside_a_later_block_runs():
    model, images = create_model(depths=(2,)), torch.randn(2, 3, 32, 32)
    model.stages[0].blocks[1].ffn.register_forward_hook(lambda module, inputs, output: output.flip(1))
    expected = model(images)
    torch.testing.assert_close(compile_blocks(model, backend="eager")(images), expected)
