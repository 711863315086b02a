"""Ridge regression on the positions of feature maps."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_ROWS = 40_000
_BATCH_SIZE = 16
# Smaller variations of an input, relative to its mean, would be lost in bfloat16, int8 or fine-tuning.
_MIN_RELATIVE_VARIATION = 0.03


def apply_in_batches(function: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    return torch.cat([function(batch) for batch in features.split(_BATCH_SIZE)])


def sample_rows(features: Tensor) -> Tensor:
    """(b, c, h, w) → at most `_MAX_ROWS` positions, (n, c). Equal b, h and w give the same positions."""
    rows = features.permute(0, 2, 3, 1).flatten(0, 2)
    if len(rows) <= _MAX_ROWS:
        return rows
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MAX_ROWS]]


def sample_patches(features: Tensor) -> Tensor:
    """What a 3×3 convolution of stride 2 reads at the positions that `sample_rows` takes of its output, (n, 9 c)."""
    padded, (height, width) = F.pad(features, (1, 1, 1, 1)), features.shape[2:]
    shifted_rows = [sample_rows(padded[..., i : i + height : 2, j : j + width : 2]) for i in range(3) for j in range(3)]
    return torch.stack(shifted_rows, 2).flatten(1)


class Ridge:
    """The regression of `y`, (n, outputs), on `x`, (n, inputs), or on some of its columns."""

    def __init__(self, x: Tensor, y: Tensor, damping: float = 1e-3) -> None:
        self.x_mean, self.y_mean = x.mean(0), y.mean(0)
        x = x - self.x_mean
        self.covariance, self.cross = (x.T @ x).double() / len(x), (x.T @ (y - self.y_mean)).double() / len(x)
        variance = self.covariance.diagonal()
        damping += 0.1 * x.shape[1] / len(x)  # few rows for each input would overfit
        variance += damping * (variance + 0.01 * variance.mean()) + 1e-12
        variance += (_MIN_RELATIVE_VARIATION * self.x_mean) ** 2

    def solve(self, inputs: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return a weight and a bias in `nn.Linear`'s layout."""
        weight = torch.linalg.solve(self.covariance[inputs][:, inputs], self.cross[inputs]).T.float()
        return weight, self.y_mean - weight @ self.x_mean[inputs]

    def select_inputs(self, count: int) -> Tensor:
        """Return `count` input indices, by three rounds of backward elimination."""
        keep_indices = torch.arange(len(self.cross), device=self.cross.device)
        for size in (
            torch.linspace(len(keep_indices), count, 4).round().int().tolist()[1:] if count < len(keep_indices) else ()
        ):
            inverse = torch.linalg.inv(self.covariance[keep_indices][:, keep_indices])
            keep_indices = keep_indices[
                ((inverse @ self.cross[keep_indices]).square().sum(1) / inverse.diagonal()).topk(size).indices
            ]
        return keep_indices


def select_informative_columns(x: Tensor, count: int) -> Tensor:
    """Greedily select the columns that best predict the others. Indices repeat if `x` has fewer than `count`."""
    x = (x - x.mean(0)) / (x.std(0) + 1e-6)
    covariance = (x.T @ x).double() / len(x) + 1e-4 * torch.eye(x.shape[1], device=x.device)
    selected: list[int] = []
    for _ in range(min(count, x.shape[1])):
        explained_variance = covariance.square().sum(0) / covariance.diagonal().clamp(min=1e-12)
        explained_variance[selected] = -1
        selected.append(best_index := int(explained_variance.argmax()))
        covariance = (
            covariance - covariance[best_index].outer(covariance[best_index]) / covariance[best_index, best_index]
        )
    return torch.tensor(selected, device=x.device)[torch.arange(count) % len(selected)]


def fit_depthwise_filters(features: Tensor, filtered: Tensor) -> Tensor:
    """For each channel, the 3×3 filter of unit norm whose output is closest to a multiple of `filtered`."""
    image_count = max(1, _MAX_ROWS // 4 // features[0, 0].numel())
    patches = F.unfold(features[:image_count], 3, padding=1).unflatten(1, (-1, 9)).permute(1, 2, 0, 3).flatten(2)
    patches = patches - patches.mean(2, keepdim=True)
    gram = (patches @ patches.mT).double()
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-4).add_(1e-6)
    target = filtered[:image_count].transpose(0, 1).flatten(1)
    filters = torch.linalg.solve(gram, (patches @ (target - target.mean(1, keepdim=True))[..., None]).double())
    return F.normalize(filters, dim=1).float().view(-1, 1, 3, 3)
