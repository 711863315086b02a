"""`train --weights A` keeps A's class ids, the rows of its class layers, and its input size."""

import copy
from dataclasses import replace
from pathlib import Path

import data_sets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import MODELS, DefaultScope
from PIL import Image
from runs import HEAD_OVERRIDES, ROOT, SHALLOW, create_plan, read_json

from coatformer import api
from coatformer.data.description import Labels
from coatformer.data.masks import read_mask
from coatformer.tasks.class_rows import RowLayout, remap_class_rows
from coatformer.training.inheritance import merge_labels
from coatformer.weights.store import open_model, save_model_directory
from coatformer.weights.tiling import Tiling

OLD_NAMES, NEW_NAMES = ["cat", "dog", "eel"], ["ant", "eel", "cat", "dog"]
SOFTMAX_BIASES = ("head.fc.bias", "fc_cls.bias", "conv_seg.bias", "cls_embed.bias")
SEGMENTERS = ("upernet", "segformer")
OVERRIDES = HEAD_OVERRIDES | {"mask_rcnn": {"model.roi_head.bbox_head.reg_class_agnostic": False}}


def write_dataset(kind, root, names):
    """The id of `names[i]` is i, or i + 1 in a COCO file."""
    if kind == "classify":
        return data_sets.write_class_directories(root, names, count=3)
    if kind in SEGMENTERS:
        data_sets.save_text(Path(root, "classes.txt"), "\n".join(names))
        return data_sets.write_mask_directories(root, range(len(names)), count=3)
    for split in ("train", "val"):
        data_sets.write_noise_image(Path(root, split, "a.png"), (64, 64))
        objects = [
            dict(id=i, image_id=1, category_id=i, bbox=[x, x, 9, 9], segmentation=[[x, x, x + 9, x, x + 9, x + 9]])
            for i, x in enumerate(range(0, 10 * len(names), 10), 1)
        ]
        categories = [dict(id=i, name=name) for i, name in enumerate(names, 1)]
        images = [dict(id=1, file_name="a.png", width=64, height=64)]
        content = dict(images=images, annotations=objects, categories=categories)
        data_sets.save_json(Path(root, split, "_annotations.coco.json"), content)
    return Path(root)


def create_initial_model(kind, names, directory, **options):
    """Save the model of a run as it is before the first step, and return its `Processor`."""
    recipe = next(ROOT.glob(f"configs/heads/{kind}.py"), f"{kind}_coatformer_n")
    data = write_dataset(kind, f"{directory}_data", names)
    plan = create_plan(recipe, data=data, cfg_options=SHALLOW | OVERRIDES.get(kind, {}), **options)
    cfg, spec = plan.task.cfg, plan.spec
    with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
        model = MODELS.build(copy.deepcopy(cfg.model))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # so that the classes' scores differ by much more than the tolerance
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif name == "level_embed":  # DINO allocates it without initializing it
            parameter.data.normal_()
    plan.load_initial_weights(model)
    for name, parameter in model.named_parameters():
        if name.endswith(SOFTMAX_BIASES):  # so that a new class takes no probability from the others
            parameter.data[len(OLD_NAMES) : len(names)] = -50
    plan.task.config.remove_training()
    save_model_directory(Path(directory), spec, model.state_dict(), {})
    inference_model = plan.task.config.build_inference_model(replace(spec, thresholds=[0.0] * len(names)))
    inference_model.load_weights(open_model(directory), torch.device("cpu"))
    return inference_model.create_processor(inference_model.spec)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        *("classify", *SEGMENTERS, "mask_rcnn", "cascade_mask_rcnn"),
        *("retinanet", "fcos", "vfnet", "rtmdet", "dino", "mask2former"),
    ],
)
@torch.no_grad()
def test_scores_of_inherited_classes_are_unchanged_before_training(kind):
    old = create_initial_model(kind, OLD_NAMES, "old", size=64)
    new = create_initial_model(kind, NEW_NAMES, "new", weights="old")
    assert (new.spec.labels.names, new.spec.size) == ([*OLD_NAMES, "ant"], 64)
    assert (new.spec.labels.values or [])[:3] == (old.spec.labels.values or [])
    image = Image.open(data_sets.write_noise_image("input.png", (64, 64)))
    (expected,), (actual,) = (model.predict_images([image]) for model in (old, new))
    if kind == "classify" or kind in SEGMENTERS:
        np.testing.assert_allclose(actual.probabilities[:3], expected.probabilities, rtol=1e-4)
        assert np.array_equal(actual.classes, expected.classes)
        return
    indices = np.flatnonzero(actual.labels < 3)[:10]
    assert len(indices) >= 3
    for i in indices:
        is_match = np.isclose(expected.boxes, actual.boxes[i], atol=0.01).all(1) & (expected.labels == actual.labels[i])
        is_match &= np.isclose(expected.scores, actual.scores[i], rtol=1e-4, atol=0)
        assert is_match.any()
        assert "mask" not in kind or any(
            np.array_equal(expected.masks[j], actual.masks[i]) for j in is_match.nonzero()[0]
        )


@pytest.mark.slow
def test_segmenter_reads_renumbered_masks_by_name_also_after_resuming():
    create_initial_model("upernet", OLD_NAMES, "old", size=32)
    data = write_dataset("upernet", "d", NEW_NAMES)
    options = dict(data=data, weights="old", work_dir="run", resume=True, cfg_options=SHALLOW)
    for epochs in (1, 2):
        run = api.train("upernet_coatformer_n", epochs=epochs, **options)
        config, item = read_json("run/model/config.json"), read_json("run/data/train.json")["data_list"][0]
        assert (config["label_names"], config["label_values"]) == ([*OLD_NAMES, "ant"], [0, 1, 2, 3])
        mask_path = data / item["seg_map_path"]
        indices = read_mask(mask_path, Labels([], config["label_values"]), item["mask_values"])
        assert np.array_equal(np.array(config["label_names"])[indices], np.array(NEW_NAMES)[Image.open(mask_path)])
        assert min(config["preprocessing"]["scale"]) == 32
    assert api.evaluate("run", data).metrics == pytest.approx(run.metrics)


def create_detector_plan(names, inherited_size=64, **options):
    """Plan a run on `names` from a model of `OLD_NAMES`, whose weights the plan does not need."""
    spec = create_plan(
        "mask_rcnn_coatformer_n", data=write_dataset("", "a", OLD_NAMES), size=64, cfg_options=SHALLOW
    ).spec
    if isinstance(inherited_size, Tiling):
        spec.preprocessing |= {"factor": inherited_size.factor, "overlap": inherited_size.overlap}
    save_model_directory(Path("old"), spec, {"unused": torch.zeros(1)}, {})
    return create_plan(
        "mask_rcnn_coatformer_n", data=write_dataset("", "b", names), weights="old", cfg_options=SHALLOW, **options
    )


def test_absent_class_is_dropped_and_named():
    plan = create_detector_plan(["fox", "eel", "cat"], size=96)
    assert (plan.spec.labels.names, plan.spec.labels.values, plan.spec.size) == (["cat", "eel", "fox"], [1, 3, 2], 96)
    assert "The dataset lacks these classes, so the model loses them: dog." in plan.decisions


def test_dataset_of_mostly_other_classes_keeps_its_ids_and_the_recipe_size():
    spec = create_detector_plan(["fox", "cat"]).spec
    assert (spec.labels.names, spec.labels.values, spec.size) == (["fox", "cat"], [1, 2], 320)


def test_segmenter_that_shares_only_the_background_keeps_the_recipe_size():
    options = dict(config="upernet_coatformer_n", cfg_options=SHALLOW)
    spec = create_plan(data=write_dataset("upernet", "a", ["background", "road"]), size=32, **options).spec
    save_model_directory(Path("old"), spec, {"unused": torch.zeros(1)}, {})
    data = write_dataset("upernet", "b", ["background", "crack"])
    assert (
        create_plan(data=data, weights="old", **options).spec.size == create_plan(data=data, **options).spec.size > 32
    )


@pytest.mark.slow
def test_larger_segmenter_does_not_log_that_it_keeps_class_rows(caplog):
    create_initial_model("upernet", OLD_NAMES, "old", size=32)
    data = write_dataset("upernet", "b", NEW_NAMES)
    overrides = SHALLOW | {"model.backbone.width": 16}
    plan = create_plan("upernet_coatformer_n", data=data, weights="old", cfg_options=overrides)
    with DefaultScope.overwrite_default_scope("mmseg"), caplog.at_level("INFO", "coatformer"):
        plan.load_initial_weights(MODELS.build(plan.task.cfg.model))
    assert "the heads start anew" in caplog.text and "keep their rows" not in caplog.text


def test_new_class_starts_from_the_mean_row_and_the_background_stays_last():
    assert remap_class_rows(torch.tensor([1.0, 2, 6]), RowLayout(), ["a", "b"], ["b", "c"]).tolist() == [2, 3, 6]


def test_tiling_is_inherited():
    assert create_detector_plan(NEW_NAMES, Tiling(64, 0.5, 8)).spec.tiling == Tiling(64, 0.5, 8)


CLASS_IDS = st.lists(
    st.tuples(st.sampled_from("abcdef"), st.integers(0, 7)), min_size=1, unique_by=(lambda x: x[0], lambda x: x[1])
).map(dict)


@given(CLASS_IDS, CLASS_IDS)
def test_merged_ids_are_distinct_and_merging_again_changes_nothing(ids, inherited_ids):
    labels, inherited = (Labels(list(mapping), list(mapping.values())) for mapping in (ids, inherited_ids))
    merged = merge_labels(labels, inherited)
    shared = [(name, value) for name, value in inherited_ids.items() if name in ids]
    assert list(zip(merged.names, merged.values, strict=True))[: len(shared)] == shared
    assert sorted(merged.names) == sorted(ids) and len(set(merged.values)) == len(ids)
    assert merge_labels(labels, merged) == merged
