"""A smaller variant's weights in a larger network."""

import data_sets
import pytest
import timm
import torch
from reference_network import randomize_vectors
from runs import NARROW

from coatformer import api
from coatformer.data.description import Labels
from coatformer.errors import UsageError
from coatformer.models.growth import can_grow, grow_state_dict
from coatformer.openmmlab.backbone import CoAtFormerBackbone
from coatformer.tasks.classification.model import TimmClassifier
from coatformer.tasks.loading import load_task
from coatformer.weights.spec import ModelSpec
from coatformer.weights.store import StoredModel

SMALL, LARGE = dict(width=8, depths=(1, 1, 2, 1)), dict(width=10, depths=(1, 2, 3, 1))


def create_network(size, **options):
    return timm.create_model("coatformer_n", **{"num_classes": 4} | size | options)


def create_trained_network(**options):
    model = randomize_vectors(create_network(SMALL, **options))
    for name, buffer in model.named_buffers():
        if name.endswith("bound"):
            buffer.uniform_(0.5, 2)  # as after an earlier growth
    return model


def create_grown_network(state_dict, size, **options):
    model = create_network(size, **options).double()
    assert can_grow(state_dict, model)
    model.load_state_dict(grow_state_dict(state_dict, model))
    return model


def create_stored_model(state_dict, kind="classify"):
    return StoredModel("small", state_dict, ModelSpec(kind, "coatformer_n", Labels(list("abcd")), {}))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("change", "options", "tolerance"),
    [
        (dict(width=10), {}, 1e-9),
        (dict(width=20), dict(global_pool="catavgmax"), 1e-9),
        (dict(depths=(2, 1, 4, 1)), {}, 1e-4),
        (LARGE, {}, 1e-4),
    ],
)
def test_grown_network_predicts_the_same(change, options, tolerance, training):
    small, x = create_trained_network(**options).double().train(training), torch.randn(4, 3, 64, 64).double()
    large = create_grown_network(small.state_dict(), SMALL | change, **options).train(training)
    torch.testing.assert_close(large(x), small(x), atol=tolerance, rtol=tolerance)


def test_weights_without_a_bound_grow_without_one():
    state_dict = {key: x for key, x in create_network(SMALL).double().state_dict().items() if not key.endswith("bound")}
    small, x = create_network(SMALL).double().eval(), torch.randn(2, 3, 64, 64).double()
    small.load_state_dict(state_dict)
    torch.testing.assert_close(create_grown_network(state_dict, SMALL | dict(width=12)).eval()(x), small(x))


def test_every_parameter_learns_and_the_copies_diverge():
    model = create_grown_network(create_trained_network().double().state_dict(), LARGE)
    model(torch.randn(4, 3, 64, 64).double()).square().sum().backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []
    torch.optim.Adam(model.parameters(), 1e-2).step()
    for name, rows in [("stem.second.conv", 8), ("stages.1.blocks.0.ffn.branch.mlp.fc1", 48)]:
        weight = model.get_submodule(name).weight
        assert (weight[rows:] - weight[: len(weight) - rows]).abs().max() > 1e-2


def test_growing_is_deterministic_and_draws_no_global_random_numbers():
    state_dict, model, before = create_trained_network().state_dict(), create_network(LARGE), torch.get_rng_state()
    torch.testing.assert_close(grow_state_dict(state_dict, model), grow_state_dict(state_dict, model), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "target", [dict(width=6), dict(width=10, depths=(1, 1, 1, 1)), LARGE | dict(channel_attn="cga")]
)
def test_smaller_network_or_other_design_is_rejected(target):
    model = TimmClassifier(dict(model_name="coatformer_n") | SMALL | target, 4)
    with pytest.raises(UsageError, match="do not fit"):
        load_task("classify_coatformer_n").training.load_initial_weights(
            model, create_stored_model(create_network(SMALL).state_dict()), True
        )


def test_restoring_never_grows():
    with pytest.raises(UsageError, match="do not fit"):
        load_task("classify_coatformer_n").evaluation.load_weights(
            TimmClassifier(dict(model_name="coatformer_n") | LARGE, 4),
            create_stored_model(create_network(SMALL).state_dict()),
        )


def test_smaller_detector_gives_its_backbone_alone():
    def create_detector(size):
        backbone = CoAtFormerBackbone("coatformer_n", **size)
        head = torch.nn.ModuleDict({"fc_cls": torch.nn.Linear(2, 5)})
        return torch.nn.ModuleDict({"backbone": backbone, "roi_head": head}).eval()

    small, large, x = create_detector(SMALL), create_detector(LARGE), torch.randn(1, 3, 64, 64)
    line = load_task("mask_rcnn_coatformer_n").training.load_initial_weights(
        large, create_stored_model(small.state_dict(), "mask_rcnn"), True
    )
    assert "grown to this size" in line and "the heads start anew" in line
    torch.testing.assert_close(large.backbone.net(x)[:, :64], small.backbone.net(x), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_backbone_grows_a_variant_that_its_init_cfg_names():
    small, x = timm.create_model("coatformer_n").eval(), torch.randn(1, 3, 32, 32)
    torch.save(small.state_dict(), "n.pth")
    init_cfg = dict(type="Pretrained", checkpoint="n.pth")
    backbone = CoAtFormerBackbone("coatformer_n", (0, 1), init_cfg=init_cfg, width=40).eval()
    backbone.init_weights()
    torch.testing.assert_close(backbone.net(x)[:, :64], small.stages[:2](small.stem(x)), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_train_grows_the_weights_of_a_smaller_run():
    options = dict(data=data_sets.write_class_directories("d"), size=32, epochs=1)
    small = api.train("classify_coatformer_n", work_dir="small", cfg_options=NARROW, **options)
    wider = NARROW | {"model.backbone.width": 12}
    large = api.train("classify_coatformer_n", work_dir="large", weights=small.folder, cfg_options=wider, **options)
    log = (large.folder / "train.log").read_text()
    assert "grown to this size" in log and "Starting anew" not in log
