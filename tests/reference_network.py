"""The network as its equations are written, from a state dict alone. It shares no code with the package."""

import torch
from torch.nn import functional as F


def strip_prefix(weights, name):
    return {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}


def apply_linear(x, weights, name):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def apply_batch_norm(x, weights, training):
    mean, variance = weights["running_mean"], weights["running_var"]
    if training:
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
    normalized = (x.movedim(1, -1) - mean) / (variance + 1e-5).sqrt()
    return (normalized * weights["weight"] + weights["bias"]).movedim(-1, 1)


def apply_dca(z, weights):
    t = torch.stack([z.mean(0), z.max(0).values, (z.var(0, correction=0) + 1e-5).sqrt()], 1)
    a = weights["adjacency"]
    f = a @ F.gelu(a @ t @ weights["w1.weight"].T) @ weights["w2.weight"].T
    return z * f.mean(1).sigmoid()


def apply_bound(x, weights):
    return x / (1 + (weights.get("bound", 0) * x**2).mean(-1, keepdim=True)).sqrt()


def compute_esa_scores(z, weights):
    logits = apply_linear(apply_bound(z, weights), weights, "query") @ weights["global_token"][:, None]
    k = weights["bound"].mean() if "bound" in weights else 0
    return (logits / (1 + k * (logits / 2) ** 2).sqrt()).softmax(0)


def apply_esa(z, weights):
    context = (compute_esa_scores(z, weights) * apply_linear(apply_bound(z, weights), weights, "key")).sum(0)
    return apply_linear(apply_bound(context, weights) * apply_linear(z, weights, "value"), weights, "out")


def apply_attention(x, weights, training):
    images = apply_batch_norm(x, strip_prefix(weights, "norm"), training).flatten(2).transpose(1, 2)
    branch_outputs = [
        torch.cat([apply_dca(z, strip_prefix(weights, "dca")), apply_esa(z, strip_prefix(weights, "esa"))], 1)
        for z in images
    ]
    return apply_linear(torch.stack(branch_outputs), weights, "merge").transpose(1, 2).reshape(x.shape)


def apply_ffn(x, weights, training):
    z = apply_batch_norm(x, strip_prefix(weights, "norm"), training).movedim(1, -1)
    return apply_linear(F.gelu(apply_linear(z, weights, "mlp.fc1")), weights, "mlp.fc2").movedim(-1, 1)


def apply_conv_encoder(x, weights, training):
    mixed = F.conv2d(x, weights["depthwise.weight"], padding=1, groups=x.shape[1])
    return apply_ffn(mixed, strip_prefix(weights, "pointwise"), training)


def apply_downsample(x, weights, training):
    return apply_batch_norm(
        F.conv2d(x, weights["conv.weight"], stride=2, padding=1), strip_prefix(weights, "norm"), training
    )


BRANCHES = dict(encoder=apply_conv_encoder, local=apply_conv_encoder, attention=apply_attention, ffn=apply_ffn)


def run_network(x, weights, depths, training=False):
    for name in ("stem.first", "stem.second"):
        x = F.gelu(apply_downsample(x, strip_prefix(weights, name), training))
    for stage, depth in enumerate(depths):
        if stage:
            x = apply_downsample(x, strip_prefix(weights, f"stages.{stage}.downsample"), training)
        for block in (strip_prefix(weights, f"stages.{stage}.blocks.{i}") for i in range(depth)):
            for name, branch in BRANCHES.items():
                x = x + block[f"{name}.scale"][:, None, None] * branch(
                    x, strip_prefix(block, f"{name}.branch"), training
                )
    return apply_linear(apply_batch_norm(x, strip_prefix(weights, "norm"), training).mean((2, 3)), weights, "head.fc")


def randomize_vectors(module):
    """In float64, with no bias at zero and no statistic at its initial value, which could hide a dropped term."""
    module = module.double()
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim == 1:
                tensor.add_(
                    torch.rand_like(tensor) if name.endswith(("_var", "bound")) else 0.3 * torch.randn_like(tensor)
                )
    return module


def assert_same_outputs_and_gradients(module, reference, x):
    x = x.double().requires_grad_()
    expected = reference(x, module.state_dict(keep_vars=True))
    actual = module(x)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    inputs, direction = [x, *module.parameters()], torch.randn_like(actual)
    gradients = (torch.autograd.grad(y, inputs, direction) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-9)
