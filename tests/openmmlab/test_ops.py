"""The replacements for mmcv's compiled ops, through mmcv's own wrappers, against plain Python."""

import importlib
import itertools
import math
import sys

import mmcv
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from torch.nn import functional as F

from coatformer.openmmlab.ops import install_extension

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
STRIDE, PADDING, DILATION = (2, 1), (1, 0), (1, 2)
LEVELS = [(3, 4), (2, 1)]


def compute_reference_iou(a, b, offset):
    def compute_area(x1, y1, x2, y2):
        return max(0, x2 - x1 + offset) * max(0, y2 - y1 + offset)

    intersection = compute_area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
    return intersection / (compute_area(*a) + compute_area(*b) - intersection)


def compute_reference_nms(boxes, scores, threshold, offset):
    keep_indices = []
    for i in sorted(range(len(boxes)), key=lambda i: -scores[i]):
        if all(compute_reference_iou(boxes[i], boxes[j], offset) <= threshold for j in keep_indices):
            keep_indices.append(i)
    return keep_indices


def compute_reference_soft_nms(boxes, scores, threshold, sigma, min_score, method, offset):
    decay = {
        "naive": lambda iou: iou < threshold,
        "linear": lambda iou: 1 if iou < threshold else 1 - iou,
        "gaussian": lambda iou: math.exp(-(iou**2) / sigma),
    }[method]
    candidates, kept_scores = dict(enumerate(scores)), {}
    while candidates:
        best = max(candidates, key=candidates.get)
        kept_scores[best] = candidates.pop(best)
        decayed = {
            i: score * decay(compute_reference_iou(boxes[i], boxes[best], offset)) for i, score in candidates.items()
        }
        candidates = {i: score for i, score in decayed.items() if score >= min_score}
    return kept_scores


def compute_reference_roi_align(features, rois, size, scale, ratio, aligned):
    def interpolate_bilinear(image, y, x):
        height, width = image.shape[1:]
        if not (-1 <= y <= height and -1 <= x <= width):
            return image[:, 0, 0] * 0
        rows = (1 - (torch.arange(height).double() - min(max(y, 0), height - 1)).abs()).clamp(min=0)
        columns = (1 - (torch.arange(width).double() - min(max(x, 0), width - 1)).abs()).clamp(min=0)
        return image @ columns @ rows

    def get_sample_coordinates(start, end, bins):
        start, end = (value * scale - 0.5 * aligned for value in (start, end))
        step = (end - start if aligned else max(end - start, 1)) / bins
        count = ratio or math.ceil(step)
        return [[start + step * (i + (k + 0.5) / count) for k in range(count)] for i in range(bins)]

    bin_values = [
        torch.stack([interpolate_bilinear(features[int(image)], y, x) for y in ys for x in xs]).mean(0)
        for image, x1, y1, x2, y2 in rois.tolist()
        for ys in get_sample_coordinates(y1, y2, size[0])
        for xs in get_sample_coordinates(x1, x2, size[1])
    ]
    return torch.stack(bin_values).view(len(rois), *size, -1).movedim(-1, 1)


def sample_bilinear(image, y, x):
    """A (c, h, w) image at a fractional position, bilinearly, with zeros outside it."""
    rows, columns = (
        (1 - (torch.arange(n) - coordinate).abs()).relu() for n, coordinate in zip(image.shape[1:], (y, x), strict=True)
    )
    return image @ columns @ rows


def compute_reference_deform_conv(x, offset, weight, mask=None, bias=None):
    """y(p) = Σ_k w_k · x(p + p_k + Δp_k) · m_k + b, with two groups of offsets and two of weights."""
    (b, _, height, width), kernel = offset.shape, weight.shape[2:]
    offset = offset.view(b, 2, *kernel, 2, height, width)
    mask = torch.ones_like(offset[:, :, :, :, 0]) if mask is None else mask.view(b, 2, *kernel, height, width)
    samples = []
    for n, row, column, group, i, j in itertools.product(*map(range, (b, height, width, 2, *kernel))):
        y_at = row * STRIDE[0] - PADDING[0] + i * DILATION[0] + offset[n, group, i, j, 0, row, column]
        x_at = column * STRIDE[1] - PADDING[1] + j * DILATION[1] + offset[n, group, i, j, 1, row, column]
        samples.append(sample_bilinear(x[n].chunk(2)[group], y_at, x_at) * mask[n, group, i, j, row, column])
    samples = torch.stack(samples).view(b, height, width, 2, *kernel, -1)
    y = torch.einsum("bhwgijc,gocij->bgohw", samples, weight.unflatten(0, (2, -1))).flatten(1, 2)
    return y if bias is None else y + bias[:, None, None]


def run_deform_conv(x, offset, weight):
    return ops.deform_conv2d(x, offset, weight, STRIDE, PADDING, DILATION, 2, 2)


def run_modulated_deform_conv(x, offset, weight, mask, bias=None):
    return ops.modulated_deform_conv2d(x, offset, mask, weight, bias, STRIDE, PADDING, DILATION, 2, 2)


def make_convolution_inputs(count):
    """The first `count` of x, offset, weight, mask and bias. Some offsets lead outside the map."""
    shapes = [(2, 4, 5, 4), (2, 24, 3, 2), (6, 2, 3, 2), (2, 12, 3, 2), (6,)]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes[:count]]


def compute_reference_attention(values, locations, weights):
    """Σ_level Σ_point weight · value(location) for each head. Locations are (x, y), from 0 to 1 across the map."""
    levels = values.split([height * width for height, width in LEVELS], 1)
    terms = []
    for n, query, head, level, point in itertools.product(*map(range, weights.shape)):
        (height, width), (x, y) = LEVELS[level], locations[n, query, head, level, point]
        image = levels[level][n, :, head].T.view(-1, height, width)
        terms.append(weights[n, query, head, level, point] * sample_bilinear(image, y * height - 0.5, x * width - 0.5))
    return torch.stack(terms).view(*weights.shape, -1).sum((3, 4)).flatten(2)


def run_deformable_attention(values, locations, weights):
    """The function that mmcv's module calls on a GPU."""
    shapes, starts = (torch.tensor(numbers, device=values.device) for numbers in (LEVELS, [0, 12]))
    return MultiScaleDeformableAttnFunction.apply(values, shapes, starts, locations, weights, 64)


def make_attention_inputs():
    values, weights = torch.randn(2, 12 + 2, 2, 3), torch.rand(2, 3, 2, 2, 4)
    return [x.double() for x in (values, 1.4 * torch.rand(*weights.shape, 2) - 0.2, weights)]


def run_focal_loss(logits):
    return ops.sigmoid_focal_loss(logits, torch.arange(len(logits), device=logits.device), 2.0, 0.25, None, "none")


def run_forward_backward(function, inputs, device="cpu"):
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    output = function(*leaves)
    grad_output = (
        torch.randint(-4, 5, output.shape, generator=torch.Generator().manual_seed(0)) / 4
    )  # exact in any dtype
    return [x.cpu() for x in (output, *torch.autograd.grad(output, leaves, grad_output.to(output)))]


def make_random_boxes(count):
    corners = 10 * torch.rand(count, 2)
    return torch.cat([corners, corners + 1 + 10 * torch.rand(count, 2)], 1), torch.rand(count)


@pytest.mark.parametrize("device", DEVICES)
@given(seed=st.integers(0, 999), count=st.integers(0, 40), threshold=st.floats(0.1, 0.9), offset=st.integers(0, 1))
def test_nms_matches_reference(device, seed, count, threshold, offset):
    torch.manual_seed(seed)
    boxes, scores = make_random_boxes(count)
    _, keep_indices = ops.nms(boxes.to(device), scores.to(device), threshold, offset)
    assert keep_indices.tolist() == compute_reference_nms(boxes.tolist(), scores.tolist(), threshold, offset)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["naive", "linear", "gaussian"])
@pytest.mark.parametrize(("count", "offset"), [(0, 0), (1, 0), (40, 0), (40, 1)])
def test_soft_nms_matches_reference(count, offset, method, device):
    boxes, scores = make_random_boxes(count)
    options = (0.3, 0.4, 0.05, method, offset)
    detections, keep_indices = ops.soft_nms(boxes.to(device), scores.to(device), *options)
    expected = compute_reference_soft_nms(
        boxes.tolist(), scores.tolist(), *options
    )  # after the op, which must not change them
    assert keep_indices.tolist() == list(expected)
    assert torch.equal(detections[:, :4].cpu(), boxes[keep_indices.cpu()])
    assert detections[:, 4].tolist() == pytest.approx(list(expected.values()), abs=1e-6)


@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_soft_nms_keeps_the_scores_of_boxes_without_area(method):
    detections, _ = ops.soft_nms(torch.ones(2, 4), torch.tensor([0.25, 0.5]), method=method)
    assert detections[:, 4].tolist() == [0.5, 0.25]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, True), (0, False)])
@pytest.mark.parametrize("channels", [3, 16])
def test_roi_align_output_and_gradient_match_reference(ratio, aligned, layout, device, channels):
    features = torch.randn(2, channels, 9, 11, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()
    rois = torch.tensor([[0, 1.3, 2.1, 14.2, 15.9], [1, -5, -4, 9, 30], [1, 4, 4, 4.6, 5]], dtype=torch.float64)
    actual = ops.RoIAlign((3, 2), 0.5, ratio, aligned=aligned)(features.to(device), rois.to(device)).cpu()
    expected = compute_reference_roi_align(features, rois, (3, 2), 0.5, ratio, aligned)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(y, features, grad_output) for y in (actual, expected)))


@given(st.integers(0, 999), st.integers(0, 3), st.booleans(), st.integers(1, 12), st.integers(1, 12))
def test_sparse_roi_align_matches_torchvision_for_any_box(seed, ratio, aligned, height, width):
    torch.manual_seed(seed)
    features = torch.randn(3, 16, height, width, requires_grad=True)
    corners, sides = 40 * torch.rand(9, 2) - 10, 30 * torch.rand(9, 2) * (torch.rand(9, 2) > 0.2)
    rois = torch.cat([torch.randint(3, (9, 1)), corners, corners + sides], 1)[: 1 + seed % 9]
    actual = ops.RoIAlign((4, 3), 0.5, ratio, aligned=aligned)(features, rois)
    expected = torchvision.ops.roi_align(features, rois, (4, 3), 0.5, ratio, aligned)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, features, expected) for y in (actual, expected)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_boxes_exact(dtype, device):
    features = torch.randn(1, 2, 4, 400, device=device).to(dtype).requires_grad_()
    rois = torch.tensor([[0, 1201.3, 1, 1290.7, 9]], device=device)
    actual, expected = (ops.roi_align(x, rois, 3, 0.25) for x in (features, features.float()))
    torch.testing.assert_close(actual, expected.to(dtype))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), features) for y in (actual, expected)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("op", "count"), [(run_deform_conv, 3), (run_modulated_deform_conv, 4), (run_modulated_deform_conv, 5)]
)
def test_deform_conv_output_and_gradients_match_reference(op, count, layout, device):
    inputs = make_convolution_inputs(count)
    formatted_inputs = [x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in inputs]
    expected = run_forward_backward(compute_reference_deform_conv, inputs)
    torch.testing.assert_close(run_forward_backward(op, formatted_inputs, device), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("trainable_indices", [[0], [1], [2], [0, 2]])
def test_deformable_convolution_with_frozen_inputs_and_two_backward_passes(trainable_indices, device):
    inputs = make_convolution_inputs(3)
    leaves = [inputs[i].requires_grad_() for i in trainable_indices]
    outputs = run_deform_conv(*(x.to(device) for x in inputs)).cpu(), compute_reference_deform_conv(*inputs)
    for grad_output in torch.randn(2, *outputs[0].shape):
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad_output, retain_graph=True) for y in outputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask_fraction", [0, 0.5])
def test_masked_convolution_is_a_convolution_within_the_mask(mask_fraction, device):
    conv = ops.MaskedConv2d(2, 3, (3, 5), padding=(1, 2)).double()
    x, mask = torch.randn(1, 2, 5, 6, dtype=torch.float64), torch.rand(1, 5, 6) < mask_fraction
    expected = F.conv2d(x, conv.weight, conv.bias, padding=(1, 2)) * mask
    torch.testing.assert_close(conv.to(device)(x.to(device), mask.to(device)).cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_deformable_attention_output_and_gradients_match_reference(device):
    inputs = make_attention_inputs()
    expected = run_forward_backward(compute_reference_attention, inputs)
    torch.testing.assert_close(run_forward_backward(run_deformable_attention, inputs, device), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("gamma", "alpha", "weighted"), [(2, 0.25, False), (0, 0.6, False), (0.5, 0.3, True)])
def test_focal_loss_and_gradient_match_reference(gamma, alpha, weighted, reduction, device):
    logits = 3 * torch.randn(5, 3, dtype=torch.float64)
    labels = torch.tensor([2, 0, 1, 1, 0] if weighted else [2, 0, 3, 1, 3])  # 3 is the background, which has no weight
    weight = torch.tensor([0.5, 2, 3], dtype=torch.float64)

    def compute_reference_loss(x):
        p, y = x.sigmoid(), F.one_hot(labels, 4)[:, :3].double()
        loss = -alpha * y * (1 - p) ** gamma * p.log() - (1 - alpha) * (1 - y) * p**gamma * (1 - p).log()
        loss = loss * (y @ weight)[:, None] if weighted else loss
        return {"none": loss, "mean": loss.sum() / len(x), "sum": loss.sum()}[reduction]

    op = ops.SigmoidFocalLoss(gamma, alpha, weight if weighted else None, reduction).to(device)
    actual = run_forward_backward(lambda x: op(x, labels.to(device)), [logits], device)
    torch.testing.assert_close(actual, run_forward_backward(compute_reference_loss, [logits]))


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_focal_loss_is_finite_for_saturated_logits(gamma):
    logits = torch.tensor([[200.0, -200], [-200, 200]], requires_grad=True)
    loss = ops.sigmoid_focal_loss(logits, torch.tensor([0, 0]), gamma, 0.25, None, "none")
    loss.sum().backward()
    torch.testing.assert_close(loss, torch.tensor([[0.0, 0], [50, 150]]))
    torch.testing.assert_close(logits.grad, torch.tensor([[0, 0], [-0.25, 0.75]]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", [run_deform_conv, run_modulated_deform_conv, run_deformable_attention, run_focal_loss])
def test_half_precision_is_fp32_rounded_at_the_end(op, dtype, autocast, device):
    inputs = {
        run_deform_conv: make_convolution_inputs(3),
        run_modulated_deform_conv: make_convolution_inputs(5),
        run_deformable_attention: make_attention_inputs(),
        run_focal_loss: [4 * torch.randn(9, 7)],
    }[op]
    inputs = [x.to(dtype) for x in inputs]
    expected = run_forward_backward(op, [x.float() for x in inputs], device)
    actual = run_forward_backward(torch.autocast(device, dtype, enabled=autocast)(op), inputs, device)
    torch.testing.assert_close(actual, [x.to(dtype) for x in expected])


def test_unimplemented_op_raises_with_its_name():
    with pytest.raises(NotImplementedError, match="roi_pool_forward needs the compiled mmcv"):
        ops.RoIPool(2)(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]))
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 2, 2]]))


@pytest.mark.slow
def test_compiled_extension_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "_ext.py").write_text("nms = 'compiled'")
    monkeypatch.setattr(mmcv, "__path__", [*mmcv.__path__, str(tmp_path)])
    monkeypatch.delattr(mmcv, "_ext")
    monkeypatch.delitem(sys.modules, "mmcv._ext")
    install_extension()
    assert importlib.import_module("mmcv._ext").nms == "compiled"
