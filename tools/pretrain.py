"""Distill several teachers into several sizes at once, on one device that holds all the images. See docs/weights.md."""

import argparse
import logging
from pathlib import Path

import torch

from coatformer.errors import UsageError
from coatformer.pretraining.run import pretrain

TEACHERS = ["convnext_pico.d1_in1k=0.4", "convnext_tiny.in12k_ft_in1k=0.8", "vit_base_patch14_dinov2.lvd142m=1"]


def parse_teacher(text: str) -> tuple[str, float]:
    name, separator, weight = text.rpartition("=")
    return (name, float(weight)) if separator else (text, 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="a directory of images, which need no labels")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/pretrain"), help="a repeated command resumes")
    parser.add_argument("--students", nargs="+", default=["coatformer_t", "coatformer_n"], help="initial MODELs")
    parser.add_argument("--teachers", nargs="+", default=TEACHERS, help="each as MODEL or MODEL=WEIGHT")
    parser.add_argument("--minutes", type=float, default=15, help="the training time, without the start-up")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("coatformer").setLevel(logging.INFO)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    try:
        teacher_weights = dict(map(parse_teacher, arguments.teachers))
        pretrain(arguments.data, arguments.work_dir, arguments.students, teacher_weights, arguments.minutes)
    except (UsageError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
