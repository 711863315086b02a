"""The Muon optimizer, against an SVD and against AdamW."""

import copy

import pytest
import torch
from torch import nn

from coatformer.muon import BatchedMuon, orthogonalize


@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (32, 32)])
def test_muon_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64)
    u, values, v = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    large = values > 0.02
    for a, b, c in [(8.2373, -23.1577, 16.6806), (4.0824, -2.8930, 0.5253), (3.9263, -2.8547, 0.5318)]:
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(orthogonalize(torch.stack([matrix, 7 * matrix])), (u * values @ v).expand(2, -1, -1))
    assert (orthogonalize(matrix[None], bfloat16=True) - u * values @ v).norm() < 0.1 * values.norm()
    assert ((values[large] > 0.1) & (values[large] < 1.9)).all()


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_muon_in_bfloat16_stays_bounded_on_gradients_of_low_rank(rank):
    update = orthogonalize(torch.randn(20, 64, rank) @ torch.randn(20, rank, 192), bfloat16=True)
    assert torch.linalg.matrix_norm(update, 2).max() < 3.5


def test_muon_moves_each_matrix_of_a_batch_as_it_would_alone():
    weights = [nn.Parameter(torch.randn(48, 24, 3, 3).contiguous(memory_format=torch.channels_last)) for _ in range(3)]
    alone = copy.deepcopy(weights)
    hyperparameters = [dict(lr=0.1 * (i + 1), weight_decay=0.1 * i) for i in range(3)]
    optimizers = [BatchedMuon([dict(s, params=[w]) for s, w in zip(hyperparameters, weights, strict=True)], lr=1)]
    optimizers += [BatchedMuon([weight], **s) for s, weight in zip(hyperparameters, alone, strict=True)]
    for _ in range(2):
        for weight in weights + alone:
            weight.grad = weight.detach().cos()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(weights, alone, atol=1e-4, rtol=0)


def test_muon_is_adamw_for_vectors_and_resumes_exactly():
    def run_step(layer, optimizer):
        layer.weight.grad, layer.bias.grad = layer.weight.detach().cos(), layer.bias.detach().cos()
        optimizer.step()

    layers = [nn.Linear(32, 32)]
    layers += [copy.deepcopy(layers[0]) for _ in range(2)]
    optimizer_types = (BatchedMuon, torch.optim.AdamW, BatchedMuon)
    optimizers = [
        optimizer_type(layer.parameters(), lr=0.1, weight_decay=0.1)
        for optimizer_type, layer in zip(optimizer_types, layers, strict=True)
    ]
    for _ in range(2):
        resumed = BatchedMuon(layers[2].parameters(), lr=9.0)
        resumed.load_state_dict(optimizers[2].state_dict())
        optimizers[2] = resumed
        list(map(run_step, layers, optimizers))
    torch.testing.assert_close(layers[0].bias, layers[1].bias)
    assert not torch.allclose(layers[0].weight, layers[1].weight)
    torch.testing.assert_close(layers[2].state_dict(), layers[0].state_dict(), rtol=0, atol=0)
