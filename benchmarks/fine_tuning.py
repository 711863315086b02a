"""A short fine-tuning run with AdamW: python benchmarks/fine_tuning.py DIRECTORY OUT NAME LEARNING_RATE

DIRECTORY is named `flowers`, `facades` or `camvid`, and NAME is a timm name. The heads are those of the `n` recipes.
"""

import argparse
from pathlib import Path

from coatformer import api

RUNS = {
    "flowers": ("classify_coatformer_n", {"size": 128, "epochs": 3}),
    "facades": ("mask_rcnn_coatformer_n", {"size": 384, "epochs": 2}),
    "camvid": ("upernet_coatformer_n", {"size": 320, "epochs": 2, "ignore_index": 11}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, parse in (("directory", Path), ("out", Path), ("name", str), ("learning_rate", float)):
        parser.add_argument(name, type=parse)
    arguments = parser.parse_args()
    cfg_options = {
        "model.backbone.model_name": arguments.name.partition(".")[0],
        "optim_wrapper.optimizer.type": "AdamW",
        "optim_wrapper.optimizer.lr": arguments.learning_rate,
        "train_cfg.val_interval": 10_000,  # validate at the end only
        "train_dataloader.num_workers": 1,
        "val_dataloader.num_workers": 0,
    }
    recipe, options = RUNS[arguments.directory.name]
    paths = {"data": arguments.directory, "work_dir": arguments.out}
    run = api.train(recipe, weights=arguments.name, cfg_options=cfg_options, **paths, **options)
    scores = {name: round(score, 1) for name, score in run.metrics.items()}
    print(f"{arguments.name} at {arguments.learning_rate} on {arguments.directory.name}: {scores}")


if __name__ == "__main__":
    main()
