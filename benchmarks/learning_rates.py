"""Fine-tune in a user's own loop, with no warm-up: python benchmarks/learning_rates.py DIRECTORY NAME LEARNING_RATE

AdamW takes batches of 32 images at 96 px, with a cosine decay. Every fifth image of DIRECTORY is held out.
`--scale` first applies `rescale_weights` to a CoAtFormer.
"""

import argparse
from pathlib import Path

import timm
import torch
from linear_probe import load_crops
from top1 import DEVICE
from torchvision.transforms import v2

from coatformer.memory import keep_freed_memory
from coatformer.models.attention import CompositeAttention
from coatformer.models.layers import FeedForward, Residual

BATCH_SIZE, SIZE = 32, 96


@torch.no_grad()
def rescale_weights(model: torch.nn.Module, factor: float) -> None:
    """Multiply the MLP and merge matrices by `factor`, and divide the adjacent BN parameters and layer scales by it.

    The outputs stay the same, bit for bit if `factor` is a power of 2. AdamW's step size does not depend on a weight's
    magnitude, so the matrices' relative learning rate is divided by `factor`.
    """
    for module in model.modules():
        if isinstance(module, Residual):
            module.scale /= factor
        elif isinstance(module, CompositeAttention):
            for parameter in module.merge.parameters():
                parameter *= factor
        elif isinstance(module, FeedForward):
            for parameter in module.norm.parameters():
                parameter /= factor
            for parameter in (module.mlp.fc1.weight, *module.mlp.fc2.parameters()):
                parameter *= factor


def fine_tune(name: str, directory: Path, learning_rate: float, step_count: int, scale: float) -> float:
    """Return top-1 in percent."""
    torch.manual_seed(0)
    crops, labels = load_crops(directory)
    model = timm.create_model(name, pretrained=True, num_classes=int(labels.max()) + 1).to(DEVICE)
    rescale_weights(model, scale)
    data_config = timm.data.resolve_model_data_config(model)
    images = v2.functional.normalize(v2.Resize(SIZE)(crops) / 255, data_config["mean"], data_config["std"])
    is_held_out = torch.arange(len(labels), device=DEVICE) % 5 == 0
    train_indices = (~is_held_out).nonzero().flatten()
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        indices = train_indices[torch.randperm(len(train_indices))[:BATCH_SIZE]]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(v2.RandomHorizontalFlip()(images[indices])), labels[indices]).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        predictions = torch.cat([model.eval()(batch).argmax(1) for batch in images[is_held_out].split(BATCH_SIZE)])
    return 100 * (predictions == labels[is_held_out]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, parse in (("directory", Path), ("name", str), ("learning_rate", float)):
        parser.add_argument(name, type=parse)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--scale", type=float, default=1.0)
    arguments = parser.parse_args()
    keep_freed_memory()
    top1 = fine_tune(arguments.name, arguments.directory, arguments.learning_rate, arguments.steps, arguments.scale)
    print(f"{arguments.name} at {arguments.learning_rate}: {top1:.1f}")


if __name__ == "__main__":
    main()
