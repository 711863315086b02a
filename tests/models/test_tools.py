"""Common PyTorch tools give the right result on CoAtFormer. Each check also runs on timm's ConvNeXt, as a control."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from timm.utils import ModelEmaV3, reparameterize_model
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import coatformer  # noqa: F401

MODEL_KWARGS = {
    "coatformer_n": dict(width=8, depths=(1, 0, 0, 1)),  # one block for each form of the attention
    "convnext_atto": dict(dims=(8, 8, 16, 16), depths=(1, 1, 1, 1), conv_mlp=False, ls_init_value=1.0),
}


def create_model(name, **kwargs):
    return timm.create_model(name, num_classes=3, **MODEL_KWARGS[name], **kwargs)


def create_trained_model(name):
    """In float64 and evaluation mode, with no vector at its initial value."""
    model = create_model(name).double().eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(0.3 * torch.rand_like(tensor))
    return model


def get_linear_layers(model):
    return [module for module in model.modules() if type(module) is nn.Linear]


def compute_gradients(model, images):
    return torch.autograd.grad(model(images).square().sum(), list(model.parameters()))


def assert_equivalent(model, reference, images):
    """`model` computes the function of `reference`, before and after folding."""
    expected = reference(images)
    assert_close(model(images), expected)
    assert_close(reparameterize_model(model, inplace=True)(images), expected)


def check_partial_state_dicts(model, images):
    expected, state_dict = model(images), copy.deepcopy(model.state_dict())
    without_bounds = [key for key in state_dict if not key.endswith("bound")]
    subsets = [dict(model.named_parameters()), [key for key in without_bounds if key.startswith("stages.3")], []]
    for keys in subsets:
        result = model.load_state_dict({key: state_dict[key] for key in keys}, strict=False)
        assert_close(model(images), expected)
        unreported_keys = state_dict.keys() - {*keys, *result.missing_keys}
        assert all(key.endswith("num_batches_tracked") for key in unreported_keys)  # BatchNorm fills that in


def check_meta_device(model, images):
    empty = create_model(model.pretrained_cfg["architecture"], device="meta").eval()
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_close(empty(images), model(images))


def check_pickling(model, images):
    assert_close(pickle.loads(pickle.dumps(model))(images), model(images))


def check_lora(model, images):
    import peft

    original_logits = model(images)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    logits = adapted(images)
    logits.square().sum().backward()
    assert not torch.allclose(logits, original_logits, atol=1e-3)
    assert all(parameter.grad.any() for parameter in adapted.parameters() if parameter.requires_grad)
    assert_equivalent(adapted, copy.deepcopy(adapted).merge_and_unload(), images)


def check_pruning(model, images):
    """After an optimizer step, `weight` is stale until the layer's pre-hook has run."""
    reference = copy.deepcopy(model)
    for layer in get_linear_layers(model):
        prune.l1_unstructured(layer, "weight", 0.5)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
    reference.load_state_dict(model.state_dict(), strict=False)
    for layer, pruned in zip(get_linear_layers(reference), get_linear_layers(model), strict=True):
        layer.weight.data = pruned.weight_orig.detach() * pruned.weight_mask
    assert_equivalent(model, reference, images)


def check_parametrizations(model, images):
    reference = copy.deepcopy(model)
    for layer, reference_layer in zip(get_linear_layers(model), get_linear_layers(reference), strict=True):
        parametrize.register_parametrization(layer, "weight", nn.Tanh())
        reference_layer.weight.data.tanh_()
    assert_equivalent(model, reference, images)


def check_dynamic_quantization(model, images):
    model, images = model.float(), images.float()
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)
    expected, actual = model(images), quantized(images)
    assert 0 < (actual - expected).norm() / expected.norm() < 0.1
    assert (reparameterize_model(quantized)(images) - expected).norm() / expected.norm() < 0.1


def check_hooks_run_once(model, images):
    layers, forward_calls, backward_calls = get_linear_layers(model), [], []
    expected = compute_gradients(model, images)
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: forward_calls.append(id(module)))
        layer.register_full_backward_hook(lambda module, *_: backward_calls.append(id(module)))
    assert_close(compute_gradients(model, images), expected)
    assert sorted(forward_calls) == sorted(backward_calls) == sorted(map(id, layers))


def check_replaced_forward(model, images):
    """One layer at a time, as any other changed layer could hide an ignored one."""
    for index in range(len(get_linear_layers(model))):
        changed, reference = copy.deepcopy(model), copy.deepcopy(model)
        layer = get_linear_layers(changed)[index]
        layer.forward = lambda x, layer=layer: F.linear(x, 2 * layer.weight, layer.bias)
        get_linear_layers(reference)[index].weight.data.mul_(2)
        assert_equivalent(changed, reference, images)


def check_folding_with_a_hook_on_any_module(model, images):
    original_logits = model(images)
    for name, module in model.named_modules():
        changed = copy.deepcopy(model)
        changed.get_submodule(name).register_forward_hook(lambda _module, _inputs, output: 1.5 * output + 0.1)
        expected = changed(images)
        assert not torch.equal(expected, original_logits), name
        assert_close(reparameterize_model(changed, inplace=True)(images), expected, msg=f"{name}: {type(module)}")


def check_folding_with_replaced_layers(model, images):
    replacements = [
        (nn.GELU, lambda _: nn.GELU("tanh")),
        (nn.GELU, lambda _: nn.ReLU()),
        (nn.Linear, lambda layer: nn.Linear(layer.in_features, layer.out_features, bias=layer.bias is None)),
        (nn.BatchNorm2d, lambda norm: nn.BatchNorm2d(norm.num_features, track_running_stats=False)),
        (nn.BatchNorm2d, lambda norm: nn.BatchNorm2d(norm.num_features, affine=False)),
        (nn.BatchNorm2d, lambda norm: timm.layers.BatchNormAct2d(norm.num_features)),
    ]
    for layer_type, create_replacement in replacements:
        changed = copy.deepcopy(model)
        for name, module in list(changed.named_modules()):
            if isinstance(module, layer_type):
                changed.set_submodule(name, create_replacement(module).double().eval())
        assert_close(reparameterize_model(changed)(images), changed(images))


def check_vmap(model, images):
    assert_close(torch.vmap(lambda image: model(image[None])[0])(images), model(images))


def check_per_sample_gradients(model, images):
    def compute_loss(parameters, image):
        return torch.func.functional_call(model, parameters, image[None]).square().sum()

    gradients = torch.vmap(torch.func.grad(compute_loss), in_dims=(None, 0))(dict(model.named_parameters()), images)
    for index, image in enumerate(images):
        assert_close([gradient[index] for gradient in gradients.values()], compute_gradients(model, image[None]))


def check_second_derivatives(model, images):
    assert torch.autograd.gradgradcheck(model, images.requires_grad_(), fast_mode=True)


def check_fx(model, images):
    assert_close(torch.fx.symbolic_trace(model)(images), model(images))


def check_torchscript_of_a_changed_model(model, images):
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear:
            model.set_submodule(name, nn.Sequential(layer, nn.Tanh()))
    assert_close(torch.jit.script(model)(images), model(images))


def check_tracing(model, images):
    assert_close(torch.jit.trace(model, images)(images[:1] + 1), model(images[:1] + 1))


def check_onnx_export(model, images):
    import onnxruntime

    model, images = model.float(), images.float()
    for dynamo in (False, True):
        torch.onnx.export(model, (images,), "model.onnx", input_names=["images"], dynamo=dynamo, verbose=False)
        (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
        assert_close(torch.from_numpy(logits), model(images), rtol=1e-4, atol=1e-4)


def check_ema(model, images):
    initial_state, average = copy.deepcopy(model.state_dict()), ModelEmaV3(model, decay=0.75)
    model.train()(images).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    average.update(model)
    model.load_state_dict(
        {key: 0.75 * initial_state[key] + 0.25 * value for key, value in model.state_dict().items()},
    )
    assert_close(average.module(images), model.eval()(images))


def check_lightning(model, images):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = create_model(model.pretrained_cfg["architecture"]).double()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    classifier = Classifier()
    classifier.model.load_state_dict(model.state_dict())
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=LightningEnvironment(),  # skips the detection of a cluster
        max_steps=1,
        barebones=True,
    )
    trainer.fit(classifier, torch.utils.data.DataLoader(images, batch_size=len(images)))
    trainer.save_checkpoint("last.ckpt")
    model.train()(images).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert_close(Classifier.load_from_checkpoint("last.ckpt").model.state_dict(), model.state_dict())


QUICK_CHECKS = [
    check_partial_state_dicts,
    check_meta_device,
    check_pickling,
    check_pruning,
    check_parametrizations,
    check_dynamic_quantization,
    check_hooks_run_once,
    check_folding_with_replaced_layers,
    check_vmap,
    check_per_sample_gradients,
    check_second_derivatives,
    check_fx,
    check_ema,
]
SLOW_CHECKS = [
    check_lora,
    check_replaced_forward,
    check_folding_with_a_hook_on_any_module,
    check_torchscript_of_a_changed_model,
    check_tracing,
    check_onnx_export,
    check_lightning,
]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_KWARGS)
@pytest.mark.parametrize("check", QUICK_CHECKS + [pytest.param(check, marks=pytest.mark.slow) for check in SLOW_CHECKS])
def test_tool_gives_the_right_result(check, name):
    check(create_trained_model(name), torch.randn(2, 3, 64, 32, dtype=torch.float64))


def check_fsdp(rank, store_path):
    """Shard whole blocks, and then every module that has parameters, which includes the attention's layers."""
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", init_method=f"file://{store_path}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for name in MODEL_KWARGS:
        for class_suffix in ("Block", ""):
            torch.manual_seed(0)
            model, images = create_trained_model(name), torch.randn(2, 2, 3, 64, 32, dtype=torch.float64)
            expected = [gradient / 2 for gradient in compute_gradients(model, images.flatten(0, 1))]
            for module in reversed(list(model.modules())[1:]):
                if type(module).__name__.endswith(class_suffix) and list(module.parameters()):
                    fully_shard(module, mesh=mesh)
            fully_shard(model, mesh=mesh)
            model(images[rank]).square().sum().backward()
            assert_close([parameter.grad.full_tensor() for parameter in model.parameters()], expected)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks processes")
def test_fsdp_on_two_processes_gives_the_unsharded_gradients():
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    torch.multiprocessing.start_processes(check_fsdp, (Path("store").absolute(),), nprocs=2, start_method="fork")
