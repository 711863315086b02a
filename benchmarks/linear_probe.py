"""Linear probes on frozen, pooled final features: python benchmarks/linear_probe.py NAME ... --data DIRECTORY ...

A NAME is anything that `timm.create_model` takes. Each DIRECTORY has one subdirectory for each class.
"""

import argparse
import statistics
from pathlib import Path

import timm
import torch
from top1 import DEVICE, load_folded_model
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from coatformer.memory import keep_freed_memory

SHORT_SIDE, CROP_SIZE = 144, 128
FOLD_COUNT, STEP_COUNT, LEARNING_RATE, WEIGHT_DECAY = 5, 500, 3e-3, 1e-2


def load_crops(directory: Path) -> tuple[Tensor, Tensor]:
    """The central crops as uint8, and their labels."""
    dataset = ImageFolder(directory, v2.Compose([v2.Resize(SHORT_SIDE), v2.CenterCrop(CROP_SIZE), v2.PILToTensor()]))
    return torch.stack([crop for crop, _ in dataset]).to(DEVICE), torch.tensor(dataset.targets, device=DEVICE)


@torch.no_grad()
def extract_pooled_features(model: nn.Module, crops: Tensor) -> Tensor:
    data_config = timm.data.resolve_model_data_config(model)
    batches = (v2.functional.normalize(x / 255, data_config["mean"], data_config["std"]) for x in crops.split(16))
    return torch.cat([model.forward_head(model.forward_features(x), pre_logits=True) for x in batches])


def score_fold(features: Tensor, labels: Tensor, fold: int) -> float:
    """Top-1 in percent on every fifth image, of a linear layer that is fitted to the others."""
    is_held_out = torch.arange(len(labels), device=DEVICE) % FOLD_COUNT == fold
    features = (features - features[~is_held_out].mean(0)) / (features[~is_held_out].std(0) + 1e-6)
    train_features, train_labels = features[~is_held_out], labels[~is_held_out]
    layer = nn.Linear(features.shape[1], int(labels.max()) + 1, device=DEVICE)
    optimizer = torch.optim.Adam(layer.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        nn.functional.cross_entropy(layer(train_features), train_labels).backward()
        optimizer.step()
    return 100 * (layer(features[is_held_out]).argmax(1) == labels[is_held_out]).float().mean().item()


def score_probe(model: nn.Module, crops: Tensor, labels: Tensor) -> float:
    torch.manual_seed(0)
    features = extract_pooled_features(model, crops)
    return statistics.mean(score_fold(features, labels, fold) for fold in range(FOLD_COUNT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    keep_freed_memory()
    datasets = {directory.name: load_crops(directory) for directory in arguments.data}
    for name in arguments.names:
        model = load_folded_model(name)
        scores = {key: score_probe(model, *dataset) for key, dataset in datasets.items()}
        scores["mean"] = statistics.mean(scores.values())
        print(f"{name}:", ", ".join(f"{key} {score:.1f}" for key, score in scores.items()), flush=True)


if __name__ == "__main__":
    main()
