"""Edge cases of the network: unusual inputs, half precision, checkpointing, and timm's interface."""

import copy
import subprocess
import sys

import pytest
import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from coatformer.models import VARIANTS, CoAtFormerBlock, CompositeAttention, Design, EfficientSpatialAttention
from coatformer.models.layers import FeedForward, Residual
from coatformer.models.recompute import should_recompute_activation


def create_model(**options):
    return timm.create_model("coatformer_n", depths=(1, 1, 1, 1), **options)


@pytest.mark.slow
def test_import_registers_the_family_and_needs_no_extra():
    code = """
import sys, timm, coatformer
assert not {"mmengine", "mmcv", "pycocotools", "matplotlib"} & set(sys.modules)
print(*timm.list_models(module="coatformer"))"""
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert listed.split() == sorted(VARIANTS)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("image", [torch.randn(2, 3, 32, 32), torch.zeros(2, 3, 64, 64), torch.ones(2, 3, 64, 64)])
def test_one_position_or_one_color_gives_finite_outputs_and_gradients(image, training):
    model = timm.create_model("coatformer_n").train(training)
    output = model(image)
    output.square().sum().backward()
    assert output.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.005), (torch.bfloat16, 0.03)])
@torch.no_grad()
def test_attention_stays_accurate_in_half_precision_over_67200_positions(dtype, tolerance, autocast, device):
    module = CompositeAttention(16).to(device).eval()
    x = 3 + 2 * torch.randn(1, 16, 200, 336, device=device)  # its sum is past fp16's largest number
    expected = module(x)
    with torch.autocast(device, dtype, enabled=autocast):
        actual = (module if autocast else module.to(dtype))(x.to(dtype))
    assert actual.dtype == dtype
    assert (actual - expected).norm() / expected.norm() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_network_stays_accurate_in_half_precision_at_detection_size(dtype):
    model, x = create_model(width=8, num_classes=0).eval(), torch.randn(1, 3, 800, 1344)
    expected, actual = model(x), model.to(dtype)(x.to(dtype))
    assert actual.dtype == dtype
    assert (actual - expected).norm() / expected.norm() < 0.03


@pytest.mark.parametrize(("channels", "height", "width"), [(1, 225, 333), (4, 33, 1025), (13, 1, 7)])
@torch.no_grad()
def test_any_size_and_channels_give_channels_last_maps_rounded_up(channels, height, width):
    feature_maps = create_model(features_only=True, in_chans=channels).eval()(torch.randn(2, channels, height, width))
    sizes = [(2, 8 * stride, -(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
    assert [tuple(stage.shape) for stage in feature_maps] == sizes
    assert all(stage.is_contiguous(memory_format=torch.channels_last) for stage in feature_maps)


def test_pretrained_stem_adapts_to_grayscale_images():
    source = create_model().eval()
    torch.save(source.state_dict(), "rgb.pth")
    grayscale = create_model(pretrained=True, pretrained_cfg_overlay={"file": "rgb.pth"}, in_chans=1).eval()
    x = torch.randn(1, 1, 64, 64)
    torch.testing.assert_close(grayscale(x), source(x.expand(-1, 3, -1, -1)))


def test_scores_sum_to_one_over_positions():
    scores = EfficientSpatialAttention(8).compute_scores(torch.randn(3, 50, 8))
    assert scores.shape == (3, 50)
    torch.testing.assert_close(scores.sum(1), torch.ones(3))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"features_only": True, "out_indices": (0, 2)}])
def test_every_parameter_learns_under_ddp(process_group, options):
    model = nn.parallel.DistributedDataParallel(create_model(**options))
    for _ in range(2):  # DDP complains of an unused parameter in the second step
        sum(output.square().mean() for output in model(torch.randn(2, 3, 64, 64))).backward()
    assert not [name for name, parameter in model.named_parameters() if not parameter.grad.any()]


@pytest.mark.slow
@pytest.mark.parametrize("features_only", [False, True])
def test_checkpointing_changes_no_gradient_or_statistic(features_only):
    plain = create_model(features_only=features_only, drop_path_rate=0.3)
    checkpointed = copy.deepcopy(plain)
    checkpointed.set_grad_checkpointing()
    x, saved_sizes = torch.randn(4, 3, 64, 64), []
    for model in (plain, checkpointed):
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            loss = sum(output.square().mean() for output in model(x))
        loss.backward()
        saved_sizes.append(len(saved))
    assert saved_sizes[1] < saved_sizes[0] / 3
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (checkpointed, plain)))


def test_sync_batchnorm_gives_the_same_outputs():
    model, x = create_model(), torch.randn(2, 3, 64, 64)
    model(x)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    torch.testing.assert_close(converted.eval()(x), model.eval()(x))


def test_drop_path_drops_whole_images_and_keeps_the_mean():
    output = Residual(nn.Identity(), 4, drop_path=0.5)(torch.ones(200, 4, 2, 2)).flatten(1)
    assert (output == output[:, :1]).all()
    torch.testing.assert_close(output.unique(), torch.tensor([1.0, 1.2]))


def test_no_weight_decay_names_the_scales_and_tokens():
    names = create_model().no_weight_decay()
    assert len(names) == 4 * 5
    assert "stages.3.blocks.0.attention.branch.esa.global_token" in names


@pytest.mark.slow
def test_compile_has_no_graph_break_and_updates_statistics_once():
    model, x = create_model(), torch.randn(2, 3, 64, 64)
    model.prune_intermediate_layers([0])
    expected = copy.deepcopy(model)
    model.set_grad_checkpointing()
    outputs = [torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected(x)]
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.slow
def test_export_serves_sizes_on_both_sides_of_the_switch():
    model, size = create_model().eval(), torch.export.Dim.DYNAMIC
    program = torch.export.export(model, (torch.randn(2, 3, 96, 96),), dynamic_shapes=({0: size, 2: size, 3: size},))
    for shape in ((3, 3, 64, 80), (2, 3, 416, 400)):
        x = torch.randn(shape)
        torch.testing.assert_close(program.module()(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_torchscript_of_the_features():
    model, x = create_model(features_only=True).eval(), torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.slow
def test_block_compiles_once_for_all_sizes_and_weights():
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    run_block = torch.compile(lambda block, x: block(x), backend=record_graph, fullgraph=True, dynamic=True)
    graph_counts = []
    for shape in ((2, 8, 5, 7), (3, 8, 9, 6)):
        block, x = CoAtFormerBlock(8, 0.0, Design()), torch.randn(shape).to(memory_format=torch.channels_last)
        torch.testing.assert_close(run_block(block, x), block(x))
        graph_counts.append(len(graphs))
    assert graph_counts[0] == graph_counts[1] > 0


def test_tensor_subclass_as_weight_disables_the_shortcuts():
    class DoublingWeight(torch.Tensor):
        """Overrides only `F.linear`, as quantized weights do."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is nn.functional.linear:
                return function(args[0], 2 * args[1].as_subclass(torch.Tensor), *args[2:])
            return super().__torch_function__(function, types, args, kwargs)

    module, x = CompositeAttention(8), torch.randn(2, 8, 4, 4)
    reference = copy.deepcopy(module)
    reference.merge.weight.data.mul_(2)
    module.merge.weight = nn.Parameter(module.merge.weight.detach().as_subclass(DoublingWeight))
    torch.testing.assert_close(module(x), reference(x))


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_recomputed_activations_save_memory_and_change_no_gradient(monkeypatch, checkpointing):
    model, x = timm.create_model("coatformer_n", width=8, depths=(1, 1, 1, 1)), torch.randn(2, 3, 64, 64)
    model.set_grad_checkpointing(checkpointing)

    def run_step(limit):
        monkeypatch.setattr("coatformer.models.recompute._MIN_HIDDEN_BYTES", limit)
        saved_sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_sizes.append(t) or t, lambda t: t):
            loss = model(x).square().sum()
        with FlopCounterMode(display=False) as counter:
            gradients = torch.autograd.grad(loss, list(model.parameters()))
        return sum(t.nbytes for t in saved_sizes), counter.get_total_flops(), gradients

    plain, recomputed = run_step(2**40), run_step(1)
    torch.testing.assert_close(recomputed[2], plain[2])
    assert checkpointing or (recomputed[0] < plain[0] and recomputed[1] == plain[1])
    ffn = torch.func.replace_all_batch_norm_modules_(model.stages[0].blocks[0].ffn)
    assert torch.func.grad(lambda x: ffn(x).square().sum())(torch.randn(2, 8, 4, 4)).any()


def test_recomputation_has_correct_first_second_and_forward_derivatives(monkeypatch):
    monkeypatch.setattr("coatformer.models.recompute._MIN_HIDDEN_BYTES", 1)
    ffn, x = FeedForward(2, 3).double(), torch.randn(2, 2, 2, 3, dtype=torch.float64, requires_grad=True)
    assert should_recompute_activation(ffn.mlp, x)
    parameters = dict(ffn.mlp.named_parameters(prefix="mlp"))

    def run_ffn(x, *values):
        return torch.func.functional_call(ffn, dict(zip(parameters, values, strict=True)), x)

    inputs = (x, *parameters.values())
    assert torch.autograd.gradcheck(run_ffn, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run_ffn, inputs, fast_mode=True)


def test_recomputation_changes_no_gradient_under_autocast(monkeypatch):
    ffn, x, gradients = FeedForward(8, 3), torch.randn(2, 8, 4, 4).to(memory_format=torch.channels_last), []
    for limit in (1, 2**40):
        monkeypatch.setattr("coatformer.models.recompute._MIN_HIDDEN_BYTES", limit)
        with torch.autocast("cpu", torch.bfloat16):
            output = ffn(x)
        gradients.append(torch.autograd.grad(output.float().square().sum(), list(ffn.parameters())))
    torch.testing.assert_close(*gradients)


def test_modified_mlp_is_called_once_without_recomputation(monkeypatch):
    monkeypatch.setattr("coatformer.models.recompute._MIN_HIDDEN_BYTES", 1)
    hooked, dropping, calls = FeedForward(8, 3), FeedForward(8, 3), []
    hooked.mlp.act.register_forward_hook(lambda *_: calls.append(1))
    hooked(torch.randn(2, 8, 4, 4)).sum().backward()
    dropping.mlp.drop2.p = 1
    assert calls == [1] and not dropping(torch.randn(2, 8, 4, 4)).any()
