"""The values that `make_plan` derives from a recipe, a data set and the options."""

import copy
import json
from pathlib import Path

import data_sets
import pytest
import torch
from data_sets import write_class_directories, write_mask_directories, write_shapes
from hypothesis import given
from hypothesis import strategies as st
from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS
from runs import build_on_meta_device, create_plan, write_derived_config

from coatformer import api
from coatformer.engine.recipes import format_config
from coatformer.openmmlab.configs import find_by_type
from coatformer.tasks.loading import Task, load_task
from coatformer.tasks.sizes import get_input_size
from coatformer.training import schedule
from coatformer.training.options import TrainingOptions


@pytest.mark.slow
def test_explicit_channels_are_validated_and_never_overwritten():
    data = data_sets.write_shapes("d")
    for config, options in (
        ("mask_rcnn_coatformer_n", {"model.neck.in_channels": [1, 2, 3, 4]}),
        (write_derived_config("mask_rcnn_coatformer_n", "model = dict(neck=dict(in_channels=[1, 2, 3, 4]))"), {}),
    ):
        with pytest.raises(api.UsageError, match=r"neck\.in_channels is \[1, 2, 3, 4\], but the backbone gives"):
            create_plan(config, data=data, cfg_options=options)


def test_comment_does_not_set_channels():
    text = "# in_channels=[32, 64, 128, 256]\nmodel = dict(backbone=dict(width=8))"
    cfg = create_plan(write_derived_config("mask_rcnn_coatformer_n", text), data=data_sets.write_shapes("d")).task.cfg
    assert cfg.model.neck.in_channels == [8, 16, 32, 64]


def test_class_names_are_not_written_to_config():
    plan = create_plan("classify_coatformer_n", data=data_sets.write_class_directories("d", ["aardvark", "zebra"]))
    assert "aardvark" not in format_config(plan.task.cfg) and "aardvark" in json.dumps(plan.record.to_json())


def create_scheduled_config(task, images, **flags):
    cfg = copy.deepcopy(task.cfg)
    cfg.merge_from_dict(schedule.compute_schedule_overrides(task, TrainingOptions(**flags), images))
    return cfg


def compute_learning_rates(cfg, iterations):
    optimizer = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0))
    schedulers = [PARAM_SCHEDULERS.build(dict(scheduler, optimizer=optimizer)) for scheduler in cfg.param_scheduler]
    for _ in range(iterations):
        yield optimizer.get_lr()["lr"][0]
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


def test_accumulation_reaches_published_batch_size_and_update_count():
    cfg = create_scheduled_config(load_task("upernet_coatformer_t"), 20_210)
    assert (cfg.optim_wrapper.accumulative_counts, cfg.optim_wrapper.optimizer.lr) == (8, 6e-5)
    assert cfg.train_cfg.max_iters == 8 * 160_000
    assert [(s["begin"], s["end"]) for s in cfg.param_scheduler] == [(0, 12_000), (12_000, 1_280_000)]

    cfg = create_scheduled_config(load_task("mask_rcnn_coatformer_t"), 118_000)
    assert (cfg.param_scheduler[0]["end"], cfg.param_scheduler[1]["milestones"]) == (8000, [27 * 59_000, 33 * 59_000])


@pytest.mark.parametrize(
    "write_derived_config",
    [f"{kind}_coatformer_{size}" for kind in ("classify", "mask_rcnn", "upernet") for size in "nt"],
)
def test_schedule_of_any_length_warms_up_and_decays(write_derived_config):
    task = load_task(write_derived_config)
    task_name = task.data.label_type

    @given(st.integers(1, 9), st.integers(1, 40))
    def check_schedule(epochs, batches):
        cfg = create_scheduled_config(task, 2 * batches, epochs=epochs, batch_size=2, data="d")
        assert create_scheduled_config(Task.create(task_name, cfg), 2 * batches, data="d").to_dict() == cfg.to_dict()
        curve = list(compute_learning_rates(cfg, epochs * batches))
        assert cfg.train_cfg.max_epochs == epochs
        assert all(0 <= learning_rate <= 1.0001 for learning_rate in curve)
        assert max(curve[: len(curve) // 10 + 2]) == pytest.approx(1)
        assert len(curve) < 20 or curve[-1] < 0.02

    check_schedule()


@pytest.mark.slow
def test_data_option_scales_learning_rate_and_random_weights_disable_freezing():
    options = {"model.backbone.norm_eval": True, "model.backbone.frozen_stages": 1}
    plan = create_plan(
        "mask_rcnn_coatformer_t", data=write_shapes("d"), weights="none", batch_size=4, size=200, cfg_options=options
    )
    wrapper, backbone = plan.task.cfg.optim_wrapper, plan.task.cfg.model.backbone
    assert (wrapper.optimizer.lr, wrapper.accumulative_counts, wrapper.paramwise_cfg.layer_decay) == (5e-5, 1, 1)
    assert (backbone.norm_eval, backbone.frozen_stages) == (False, -1)
    assert "random weights" in "".join(plan.decisions)
    assert plan.spec.preprocessing["scale"] == (333, 200)
    assert {max(step["scales"])[0] for step in find_by_type(plan.task.cfg.train_dataloader, "RandomChoiceResize")} == {
        150,
        200,
    }


@pytest.mark.parametrize(("requested_batch_size", "batch"), [(None, 10), (50, 50), (500, 80)])
def test_small_data_set_reduces_batch_size_unless_requested(requested_batch_size, batch):
    plan = create_plan(
        "classify_coatformer_n", data=write_class_directories("d", count=50), batch_size=requested_batch_size
    )
    assert plan.task.cfg.train_dataloader.batch_size == batch


def test_explicit_learning_rate_is_not_scaled():
    plan = create_plan(
        "classify_coatformer_n", data=write_class_directories("d"), cfg_options={"optim_wrapper.optimizer.lr": 0.123}
    )
    assert plan.task.cfg.optim_wrapper.optimizer.lr == 0.123


@pytest.mark.slow
@pytest.mark.parametrize("size", "nt")
def test_class_count_is_set_in_every_head(size):
    heads = build_on_meta_device(
        create_plan(f"cascade_mask_rcnn_coatformer_{size}", data=write_shapes("d")).task.cfg
    ).roi_head
    assert [head.fc_cls.out_features for head in heads.bbox_head] == [4, 4, 4]
    assert [head.conv_logits.out_channels for head in heads.mask_head] == [3, 3, 3]


def test_backbone_override_updates_head_channels():
    options = {"model.backbone.model_name": "resnet18"}
    cfg = create_plan(
        "upernet_coatformer_t", data=write_mask_directories("d"), weights="none", size=64, cfg_options=options
    ).task.cfg
    assert (cfg.model.decode_head.in_channels, cfg.model.auxiliary_head.in_channels) == ([64, 128, 256, 512], 256)
    assert get_input_size(cfg) == 64
    assert (
        cfg.model.data_preprocessor.size == find_by_type(cfg.train_dataloader, "RandomCrop")[0]["crop_size"] == (64, 64)
    )


@pytest.mark.slow
def test_heads_without_template_are_not_stored_in_spec():
    plan = create_plan("mask_rcnn_coatformer_n", data=write_shapes("d"), cfg_options={"model.neck.type": "PAFPN"})
    assert (plan.spec.kind, plan.spec.heads) == ("detector", {})


@pytest.mark.slow
def test_ade20k_recipe_keeps_mask_values():
    root = Path("data/ade/ADEChallengeData2016")
    for split in ("training", "validation"):
        write_mask_directories(root, images=f"images/{split}", masks=f"annotations/{split}")
        for path in (root / "images" / split).iterdir():
            path.rename(path.with_suffix(".jpg"))
    labels = create_plan("upernet_coatformer_t").spec.labels
    assert (labels.names[0], labels.values, labels.ignore) == ("wall", list(range(1, 151)), 0)
