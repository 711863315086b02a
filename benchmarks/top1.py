"""Top-1 of ImageNet classifiers on directories named by WordNet id: python benchmarks/top1.py DIRECTORY NAME ...

A NAME is anything that `timm.create_model` takes. `--logo` pastes a small logo into a corner of each crop.
"""

import argparse
import os
from pathlib import Path

import timm
import torch
from PIL import Image, ImageDraw
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torchvision.datasets import ImageFolder
from torchvision.transforms.v2 import functional as F

from coatformer.memory import keep_freed_memory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOGO_WIDTH, LOGO_HEIGHT, LOGO_MARGIN = 48, 20, 6


def draw_logo() -> torch.Tensor:
    logo = Image.new("RGB", (LOGO_WIDTH, LOGO_HEIGHT), "red")
    ImageDraw.Draw(logo).text((5, 2), "LOGO", "white", font_size=14)
    return F.pil_to_tensor(logo) / 255


def load_folded_model(name: str) -> torch.nn.Module:
    model = timm.utils.reparameterize_model(timm.create_model(name, pretrained=True).eval())
    return model.to(DEVICE, memory_format=torch.channels_last)


@torch.no_grad()
def measure_top1(name: str, directory: Path, with_logo: bool) -> float:
    model = load_folded_model(name)
    data_config, synsets = resolve_model_data_config(model), ImageNetInfo().label_names()
    logo = F.normalize(draw_logo(), data_config["mean"], data_config["std"]).to(DEVICE)
    dataset = ImageFolder(directory, create_transform(**data_config))
    class_indices = torch.tensor([synsets.index(synset) for synset in dataset.classes])
    correct_count = 0
    for images, labels in torch.utils.data.DataLoader(dataset, 8, num_workers=os.cpu_count() // 4):
        images = images.to(DEVICE)
        if with_logo:
            images[..., -LOGO_HEIGHT - LOGO_MARGIN : -LOGO_MARGIN, -LOGO_WIDTH - LOGO_MARGIN : -LOGO_MARGIN] = logo
        correct_count += int((model(images).argmax(1).cpu() == class_indices[labels]).sum())
    return 100 * correct_count / len(dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--logo", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.names:
        print(f"{name}: {measure_top1(name, arguments.directory, arguments.logo):.1f}", flush=True)


if __name__ == "__main__":
    main()
