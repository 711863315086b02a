"""Mixed precision and `--compile` in training."""

import data_sets
import pytest
import torch
from runs import FEW_BOXES, SHALLOW, STORED, get_small_overrides, train_shallow_classifier
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from coatformer import api
from coatformer.engine.devices import get_amp_dtype, has_cpu_bfloat16

CLASSIFY = ["classify_coatformer_n", "--data", "d", "--size", "32", "--batch-size", "4", "--work-dir", "run"]


@pytest.mark.slow
def test_boxes_stay_float32_under_mixed_precision(monkeypatch):
    monkeypatch.setattr("coatformer.engine.devices.has_cpu_bfloat16", lambda: True)
    boxes, layers = set(), set()

    def record_dtypes(module, inputs, output):
        if type(module).__name__ == "RoIAlign":
            boxes.add(inputs[1].dtype)
        elif isinstance(module, nn.Linear) and module.training:
            layers.add(output.dtype)

    with register_module_forward_hook(record_dtypes):
        api.train(
            "cascade_mask_rcnn_coatformer_n",
            data=data_sets.write_shapes("d", 2, 2),
            size=64,
            epochs=1,
            amp=True,
            cfg_options=SHALLOW | FEW_BOXES,
        )
    assert boxes == {torch.float32} and torch.bfloat16 in layers


@pytest.fixture
def data():
    return data_sets.write_class_directories("d")


@pytest.mark.parametrize(
    ("kind", "device"),
    [(kind, "cpu") for kind in ("classify", "upernet")]
    + [pytest.param(kind, "cuda", marks=pytest.mark.cuda) for kind in ("classify", "mask_rcnn", "upernet")],
)
def test_amp_computes_in_half_precision_and_keeps_scores(kind, device):
    if device == "cpu" and not has_cpu_bfloat16():
        pytest.skip("needs a CPU with bfloat16 instructions")
    data = data_sets.write_data_set_for_recipe(kind, "d")
    dtypes = set()
    with register_module_forward_hook(lambda _, __, output: dtypes.add(getattr(output, "dtype", None))):
        run = api.train(f"{kind}_coatformer_n", data=data, size=64, epochs=1, amp=True, cfg_options=SHALLOW)
    assert getattr(torch, get_amp_dtype(device)) in dtypes
    assert api.evaluate(run.folder, data).metrics == pytest.approx(run.metrics, abs=0.1)


def collect_dtypes(function):
    dtypes = set()
    with register_module_forward_hook(lambda _, __, output: dtypes.add(getattr(output, "dtype", None))):
        function()
    return dtypes - {None}


@pytest.mark.skipif(not has_cpu_bfloat16(), reason="needs a CPU with bfloat16 instructions")
def test_bfloat16_is_default_where_supported(monkeypatch):
    data_sets.write_data_set_for_recipe("classify", "d")
    assert torch.bfloat16 in collect_dtypes(lambda: train_shallow_classifier(epochs=1))
    assert torch.bfloat16 in collect_dtypes(lambda: train_shallow_classifier(resume=True))
    assert collect_dtypes(lambda: train_shallow_classifier(epochs=1, amp=False, work_dir="full")) == {torch.float32}
    assert collect_dtypes(lambda: train_shallow_classifier(resume=True, work_dir="full")) == {torch.float32}
    assert collect_dtypes(lambda: api.train("run/config.py", work_dir="a", amp=False)) == {torch.float32}
    plain = {"work_dir": "c", "cfg_options": {"optim_wrapper.type": "OptimWrapper"}}
    assert collect_dtypes(lambda: api.train("run/config.py", **plain)) == {torch.float32}
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert collect_dtypes(lambda: api.train("run/config.py", work_dir="b")) == {torch.float32}
    assert collect_dtypes(lambda: train_shallow_classifier(epochs=3, resume=True)) == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "cascade_mask_rcnn", "upernet", "distill"])
def test_compiled_run_traces_graphs_and_saves_plain_keys(kind, device):
    """On a GPU as users run it, with --amp. On a CPU the graph is traced whole, but no C++ is built from it."""
    overrides = get_small_overrides(kind) | (
        {"model.teacher.model_name": str(STORED / "classify")} if kind == "distill" else {}
    )
    if device == "cpu":
        overrides["compile"] = {"backend": "eager", "fullgraph": True}
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    options = dict(size=64, epochs=1, compile=True, amp=device == "cuda", cfg_options=overrides)
    run = api.train(f"{kind}_coatformer_n", data=data_sets.write_data_set_for_recipe(kind, "d"), **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert not [key for key in load_file(run.folder / "model/model.safetensors") if "_orig_mod" in key]


def test_amp_is_rejected_without_native_bfloat16(data, cli, monkeypatch):
    monkeypatch.setattr("coatformer.engine.devices.has_cpu_bfloat16", lambda: False)
    status, _, error = cli("train", *CLASSIFY, "--amp")
    assert status == 2 and "--amp needs a CUDA GPU" in error
