"""An int8 file gives the same results in OpenVINO as in ONNX Runtime."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from coatformer.export.onnx_graph import select_attention_forms, to_onnx
from coatformer.export.quantization import quantize_model


@pytest.fixture
def openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # otherwise the import sends a usage event
    import openvino

    return openvino


class LogitsAndFeatureMaps(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        features, feature_maps = self.network.forward_intermediates(x, indices=[1], norm=False)
        return self.network.forward_head(self.network.norm(features)), *feature_maps


class PyramidPooling(nn.Module):
    """As in UperNet, signed features are concatenated with upsampled outputs of a ReLU."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch = nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 16, 1)
        self.bottleneck, self.classifier = nn.Conv2d(32, 8, 3, padding=1), nn.Conv2d(8, 4, 1)

    def forward(self, x):
        x = F.gelu(self.stem(x)) - 0.2
        context = F.interpolate(self.branch(F.avg_pool2d(x, 2)).relu(), x.shape[2:], mode="bilinear")
        return (self.classifier(self.bottleneck(torch.cat([x, context], 1)).relu()),)


@torch.no_grad()
def assert_int8_matches_pytorch(module, openvino):
    images = F.interpolate(torch.randn(8, 3, 4, 4), 96, mode="bicubic")
    expected_outputs = module(images)
    select_attention_forms(module, images, for_int8=True)
    model = to_onnx(module, images[:2], {0: "batch", 2: "height", 3: "width"})
    onnx.save(quantize_model(model, lambda: images.split(1), ()), "int8.onnx")
    onnx.checker.check_model("int8.onnx")

    runtime_outputs = {
        "onnxruntime": onnxruntime.InferenceSession("int8.onnx").run(None, {"image": images.numpy()}),
        "openvino": openvino.Core()
        .compile_model("int8.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(images.numpy())
        .to_tuple(),
    }
    for runtime, outputs in runtime_outputs.items():
        for actual, expected in zip(outputs, expected_outputs, strict=True):
            error = np.linalg.norm(actual - expected.numpy()) / expected.norm().item()
            assert 0 < error < 0.06, runtime


@pytest.mark.slow
def test_int8_concatenation_is_correct_in_both_runtimes(openvino):
    module = PyramidPooling().eval()
    for layer in module.children():
        nn.init.kaiming_normal_(layer.weight)
    assert_int8_matches_pytorch(module, openvino)


@pytest.mark.slow
@torch.no_grad()
def test_int8_backbone_is_correct_in_both_runtimes(openvino):
    """Stage 1's output feeds only a downsampling layer, as in a classifier. Stage 2's has a second consumer."""
    network = timm.create_model("coatformer_n", width=16, depths=(1, 1, 0, 0), num_classes=10).eval()
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)  # the exporter merges equal tensors, and layers that share one are not smoothed
    for stage in network.stages[:2]:
        stage.blocks[0].ffn.branch.mlp.fc2.bias.normal_(std=10)  # uneven channel ranges, as in pretrained weights
    module = timm.utils.reparameterize_model(LogitsAndFeatureMaps(network)).eval()
    assert_int8_matches_pytorch(module, openvino)
