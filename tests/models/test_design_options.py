"""The ablations and the related methods, each against its equations."""

import itertools
import math

import data_sets
import pytest
import reference_network
import timm
import torch
from reference_network import assert_same_outputs_and_gradients, randomize_vectors
from runs import NARROW
from timm.utils import reparameterize_model
from torch import nn
from torch.nn import functional as F

from coatformer import api
from coatformer.export.onnx_graph import to_onnx
from coatformer.models import CoAtFormerBlock, Design
from coatformer.models.alternatives import StandoutMlp
from coatformer.models.blocks import CHOICES
from coatformer.models.head import ClassToken
from coatformer.runtime.onnx_session import open_session

OPTIONS = [{key: value} for key, values in CHOICES.items() for value in values[1:]] + [{"global_pool": "token"}]
# Between them, these have every option.
COMBINATIONS = [
    dict(attn_layout="dca_first", encoder="mbconv", global_pool="token"),
    dict(attn_layout="esa_first", channel_attn="cga", adaptive_dropout=True),
    dict(attn_fusion="add", encoder="none"),
    dict(attn_fusion="weighted"),
    dict(channel_attn="none"),
    dict(spatial_attn="none"),
    dict(mixer="conv"),
    dict(mixer="xcit", adaptive_dropout=True),
]


def create_small_model(depths=(1, 1, 1, 1), **options):
    return timm.create_model("coatformer_n", width=8, depths=depths, **options)


def test_combinations_cover_every_option():
    assert all(any(option.items() <= combination.items() for combination in COMBINATIONS) for option in OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS + COMBINATIONS[:3], ids=str)
def test_option_trains_all_parameters_and_folds(options):
    options = options | {"depths": (1, 0, 0, 1)}  # one block for each form of the attention; scripting is slow
    model, x = randomize_vectors(create_small_model(**options)), torch.randn(3, 3, 70, 96, dtype=torch.float64)
    model.eval()(x).square().sum().backward()  # in training, the final norm would cancel the last biases
    assert [name for name, parameter in model.named_parameters() if parameter.grad.abs().max() < 1e-13] == []
    folded = reparameterize_model(model)
    torch.testing.assert_close(folded(x), model(x))
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))
    assert [name for name, module in folded.named_modules() if isinstance(module, nn.BatchNorm2d)] == ["norm"]
    assert create_small_model(device="meta", **options)(x.to("meta").float()).shape == (3, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("options", COMBINATIONS, ids=str)
def test_option_round_trips_through_model_directory_and_onnx(options):
    overrides = NARROW | {f"model.backbone.{key}": value for key, value in options.items()}
    overrides["model.backbone.depths"] = [1]  # every stage has the same parts, and tracing is slow
    run = api.train(
        "classify_coatformer_n", data=data_sets.write_class_directories("d"), size=32, epochs=1, cfg_options=overrides
    )
    assert api.evaluate(run.folder, "d").metrics == run.metrics
    loaded = timm.create_model(f"local-dir:{run.folder}/model", pretrained=True).eval()
    expected = timm.create_model("coatformer_n", width=8, depths=[1], num_classes=2, **options).eval()
    expected.load_state_dict(loaded.state_dict())
    graph = to_onnx(reparameterize_model(loaded), torch.randn(2, 3, 64, 64), {0: "batch", 2: "height", 3: "width"})
    x = torch.randn(3, 3, 45, 80)
    (logits,) = open_session(graph.SerializeToString()).run(None, {"image": x.numpy()})
    torch.testing.assert_close(torch.tensor(logits), expected(x), rtol=1e-3, atol=1e-4)


def split_heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(0, 1)  # (n, c) → (count, n, c / count)


def apply_cga(z, weights):
    q, k, v = (split_heads(x, 3) for x in reference_network.apply_linear(z, weights, "qkv").chunk(3, 1))
    mixed = (q.mT @ k / len(z) ** 0.5).softmax(2) @ v.mT
    return reference_network.apply_linear(mixed.flatten(0, 1).T, weights, "proj")


def apply_named_dca(z, weights, name):
    return reference_network.apply_dca(z, reference_network.strip_prefix(weights, f"{name}.dca"))


def apply_named_esa(z, weights, name):
    return reference_network.apply_esa(z, reference_network.strip_prefix(weights, f"{name}.esa"))


def apply_merge(z, weights):
    return reference_network.apply_linear(z, weights, "merge")


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        (
            dict(attn_layout="dca_first"),
            lambda z, w: apply_merge(apply_named_esa(apply_named_dca(z, w, "first"), w, "second"), w),
        ),
        (
            dict(attn_layout="esa_first"),
            lambda z, w: apply_merge(apply_named_dca(apply_named_esa(z, w, "first"), w, "second"), w),
        ),
        (dict(attn_fusion="add"), lambda z, w: apply_named_dca(z, w, "channel") + apply_named_esa(z, w, "spatial")),
        (
            dict(attn_fusion="weighted"),
            lambda z, w: torch.lerp(
                apply_named_esa(z, w, "spatial"), apply_named_dca(z, w, "channel"), w["balance"].sigmoid()
            ),
        ),
        (dict(channel_attn="none"), lambda z, w: apply_merge(apply_named_esa(z, w, "first"), w)),
        (dict(spatial_attn="none"), lambda z, w: apply_merge(apply_named_dca(z, w, "first"), w)),
        (
            dict(channel_attn="cga"),
            lambda z, w: apply_merge(
                torch.cat(
                    [apply_cga(z, reference_network.strip_prefix(w, "channel")), apply_named_esa(z, w, "spatial")], 1
                ),
                w,
            ),
        ),
    ],
)
def test_attention_variants_equal_their_equations(options, formula):
    def compute_reference(x, weights):
        images = (
            reference_network.apply_batch_norm(x, reference_network.strip_prefix(weights, "norm"), True).flatten(2).mT
        )
        return torch.stack([formula(z, reference_network.strip_prefix(weights, "mix")) for z in images]).mT.reshape(
            x.shape
        )

    attention = randomize_vectors(CoAtFormerBlock(24, 0.0, Design(**options)).attention.branch)
    assert_same_outputs_and_gradients(attention, compute_reference, torch.randn(2, 24, 3, 5))


def test_xcit_layer_equals_its_equations():
    def compute_reference(image, w):
        def apply_layer_norm(x, name):
            return F.layer_norm(x, [24], w[f"{name}.weight"], w[f"{name}.bias"])

        def apply_depthwise(x, name):
            return F.conv2d(x, w[f"local_mp.{name}.weight"], w[f"local_mp.{name}.bias"], padding=1, groups=24)

        w, x = reference_network.strip_prefix(w, "layer"), image[0].flatten(1).T
        q, k, v = (
            split_heads(y, 3)
            for y in reference_network.apply_linear(apply_layer_norm(x, "norm1"), w, "attn.qkv").chunk(3, 1)
        )
        covariance = (q / q.norm(dim=1, keepdim=True)).mT @ (k / k.norm(dim=1, keepdim=True))
        mixed = ((covariance * w["attn.temperature"]).softmax(2) @ v.mT).flatten(0, 1).T
        x = x + w["gamma1"] * reference_network.apply_linear(mixed, w, "attn.proj")
        local = F.gelu(apply_depthwise(apply_layer_norm(x, "norm3").T.reshape(image.shape), "conv1"))
        local = apply_depthwise(
            reference_network.apply_batch_norm(local, reference_network.strip_prefix(w, "local_mp.bn"), False), "conv2"
        )
        x = x + w["gamma3"] * local[0].flatten(1).T
        x = x + w["gamma2"] * reference_network.apply_linear(
            F.gelu(reference_network.apply_linear(apply_layer_norm(x, "norm2"), w, "mlp.fc1")), w, "mlp.fc2"
        )
        return x.T.reshape(image.shape)

    layer = randomize_vectors(CoAtFormerBlock(24, 0.0, Design(mixer="xcit")).xcit).eval()
    assert_same_outputs_and_gradients(layer, compute_reference, torch.randn(1, 24, 3, 5))


def test_class_attention_equals_its_equations():
    def compute_reference(image, w):
        z = torch.cat([w["token"][0], image[0].flatten(1).T])
        q, k, v = (split_heads(reference_network.apply_linear(z, w, f"attention.{name}"), 3) for name in "qkv")
        k = k + torch.randn(3, 1, 8)  # the key's bias, which we leave out, changes nothing
        read = (q[:, :1] @ k.mT / math.sqrt(24 / 3)).softmax(2) @ v
        return z[:1] + reference_network.apply_linear(read.reshape(1, 24), w, "attention.proj")

    assert_same_outputs_and_gradients(randomize_vectors(ClassToken(24)), compute_reference, torch.randn(1, 24, 3, 5))
    token = ClassToken(4096, device="meta").to_empty(device="cpu")
    token.reset_parameters()
    assert token.token.shape == (1, 1, 4096) and token.token.std().item() == pytest.approx(0.02, rel=0.05)


def test_reset_classifier_keeps_adds_and_removes_class_token():
    model, x = create_small_model(global_pool="token"), torch.randn(2, 3, 64, 64)
    pool = model.head.global_pool
    model.reset_classifier(3)
    assert model.head.global_pool is pool and "head.global_pool.token" in model.no_weight_decay()
    model.reset_classifier(0, "avg")
    assert not list(model.head.parameters())
    model.reset_classifier(4, "token")
    assert isinstance(model.head.global_pool, ClassToken) and model(x).shape == (2, 4)


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (0, 0), (0.5, -0.3)])
@torch.no_grad()
def test_adaptive_dropout_equals_its_formula(alpha, beta):
    layer, a = randomize_vectors(StandoutMlp(4, 6, alpha, beta)), torch.randn(1, 4, dtype=torch.float64)
    keep_probability, units = (a @ (alpha * layer.fc1.weight + beta).T).sigmoid(), F.gelu(layer.fc1(a))
    torch.testing.assert_close(layer.eval()(a), layer.fc2(units * keep_probability))
    layer.fc2 = nn.Identity()
    masks = layer.train()(a.expand(20000, -1)) / units
    assert set(masks.round(decimals=6).unique().tolist()) == {0, 1}
    torch.testing.assert_close(masks.mean(0, keepdim=True), keep_probability, rtol=0, atol=0.015)


def test_adaptive_dropout_is_in_every_ffn_and_adds_no_parameter():
    model = create_small_model(adaptive_dropout=True)
    assert model.state_dict().keys() == create_small_model().state_dict().keys()
    assert [name.split(".")[4] for name, module in model.named_modules() if isinstance(module, StandoutMlp)] == [
        "ffn"
    ] * 4


def test_only_contradictory_combinations_are_rejected():
    accepted = 0
    for values in itertools.product(*CHOICES.values()):
        try:
            Design(*values)
            accepted += 1
        except ValueError as error:
            assert sum(name in str(error) for name in CHOICES) >= 2
    attentions = 2 * (3 + 2) + 2 + 1  # two branches, fused or in turn; a channel branch alone; ESA alone
    assert accepted == 3 * (
        2 * attentions + 1 + 2
    )  # encoders × (composite, conv and xcit, with dropout if it has an FFN)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("encoder=cnn", "encoder must be one of"), ("encoder=None", "not None"), ("adaptive_dropout=yes", "must be one")],
)
def test_invalid_option_value_is_a_usage_error(cli, setting, message):
    arguments = ["--data", data_sets.write_class_directories("d"), "--cfg-options", f"model.backbone.{setting}"]
    status, _, error = cli("train", "classify_coatformer_n", *arguments)
    assert (status, error.count("\n")) == (2, 1) and message in error
