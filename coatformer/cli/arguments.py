"""Every command's arguments."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from .. import __version__
from ..errors import MissingExtraError
from . import commands

_MODEL = "a run directory, a model directory, a checkpoint file, a timm name or hf-hub:OWNER/NAME"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


class _ConfigOptionsAction(argparse.Action):
    """mmengine's KEY=VALUE syntax. mmengine is imported late, so that --help works without it."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, *_: Any) -> None:
        try:
            from mmengine.config import DictAction
        except ModuleNotFoundError:
            parser.exit(2, f"error: {MissingExtraError('mmengine')}\n")
        for pair in values:
            try:
                DictAction(self.option_strings, self.dest)(parser, namespace, [pair])
            except (ValueError, AssertionError):
                parser.error(f"--cfg-options takes KEY=VALUE, not {pair}")


def main_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="coatformer", description="Train, score and run models with the CoAtFormer backbone.")
    parser.add_argument("--version", action="version", version=__version__)
    add = parser.add_subparsers(required=True, metavar="COMMAND").add_parser

    demo = add("demo", help="train a small detector on drawn shapes, in a few minutes")
    demo.add_argument("--epochs", type=int, metavar="N", help="train for longer, or shorter")
    demo.set_defaults(command=commands.demo)

    check = add("check", help="say what a data directory holds, and what is wrong with it")
    check.add_argument("data_root", metavar="DIR")
    _add_ignore_index(check)
    _add_label_options(check)
    check.add_argument("--out", metavar="DIR", default="work_dirs/checks", help="for the contact sheet (%(default)s)")
    check.set_defaults(command=commands.check)

    add_train(add("train", help="train a recipe"))

    test = add("test", help="score a model, and find the images whose labels are probably wrong")
    test.add_argument("model", metavar="MODEL", help=_MODEL)
    test.add_argument("--data", metavar="DIR", required=True)
    test.add_argument("--split", choices=["train", "val", "test"], help="(val, if the directory has it)")
    test.add_argument("--out", metavar="DIR", help="for report.html and per_image.csv, which rank the label errors")
    _add_label_options(test)
    _add_size(test)
    _add_device(test)
    _add_config(test)
    _add_json(test)
    test.set_defaults(command=commands.test)

    _add_compare(add("compare", help="score and time several models on the same images"))

    _add_predict(add("predict", help="run a model on images or videos"))

    explain = add("explain", help="draw the backbone's attention, its channel gates and Grad-CAM")
    explain.add_argument("model", metavar="MODEL", help=_MODEL)
    explain.add_argument("images", metavar="IMAGE_OR_DIR", nargs="+")
    explain.add_argument("--out", metavar="DIR", required=True)
    explain.add_argument("--label", metavar="NAME", help="the class for Grad-CAM, instead of the model's own choice")
    explain.set_defaults(command=commands.explain)

    export = add("export", help="write a model as ONNX, and check it against PyTorch")
    export.add_argument("model", metavar="MODEL", help=_MODEL)
    export.add_argument("--out", metavar="FILE.onnx", required=True)
    size_help = "a static input shape, for TensorRT and mobile runtimes"
    export.add_argument("--size", type=_parse_size, metavar="N|HxW", help=size_help)
    export.add_argument("--int8", action="store_true", help="quantize it")
    export.add_argument("--calibrate", metavar="DIR", help="for --int8: images like those that the model will see")
    export.set_defaults(command=commands.export)

    _add_benchmark(add("benchmark", help="time any timm models side by side"))

    self_test = add("self-test", help="try every task on this machine, and print a table for a bug report")
    _add_device(self_test)
    self_test.add_argument("--quick", action="store_true", help="leave out --compile, the tests and the benchmark")
    self_test.set_defaults(command=commands.self_test)

    publish = add("publish", help="upload a model to the Hugging Face Hub")
    publish.add_argument("model", metavar="MODEL", help=_MODEL)
    publish.add_argument("repository", metavar="OWNER/NAME")
    publish.add_argument("--public", action="store_true", help="let anyone see it; without this it is private")
    publish.set_defaults(command=commands.publish)
    return parser


def _add_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help=f"{_MODEL}. The others are compared with the first")
    add("--data", metavar="DIR", required=True)
    add("--split", choices=["val", "test"], help="(val, if the directory has it)")
    add("--out", metavar="DIR", help="for report.html and per_image.csv")
    config_help = "once for each model whose heads are not our recipes', in their order"
    add("--config", dest="configs", action="append", default=[], metavar="FILE", help=config_help)
    _add_label_options(parser)
    _add_device(parser)
    _add_json(parser)
    parser.set_defaults(command=commands.compare)


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("images", metavar="INPUT", nargs="+", help="an image, a directory of images, or a video")
    add("--out", metavar="DIR", required=True, help="for predictions.json and the visualizations, or for a data set")
    format_help = "write a data set of the images and their predicted labels; or, with csv, add predictions.csv"
    add("--format", choices=["coco", "yolo", "voc", "labelme", "masks", "csv"], help=format_help)
    threshold_help = "the minimum score, instead of the model's own. Repeat it for several classes"
    add("--threshold", type=_parse_threshold, action="append", metavar="[CLASS=]P", help=threshold_help)
    add("--no-pictures", action="store_false", dest="pictures", help="write only the predictions")
    _add_size(parser)
    _add_device(parser)
    _add_config(parser)
    parser.set_defaults(command=commands.predict)


def _parse_threshold(text: str) -> tuple[str | None, float]:
    class_name, separator, value = text.rpartition("=")
    try:
        return class_name if separator else None, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"takes a score such as 0.5, or a class and a score such as cat=0.5, not {text}"
        ) from None


def _add_benchmark(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "--size, --batch-size and --backend take several values, with commas between them."
    add("models", metavar="MODEL", nargs="+", help="any timm name, a stored model, or an ONNX file")
    add("--size", dest="sizes", type=_create_list_parser(_parse_size), action="extend", metavar="N|HxW", help="(224)")
    add("--batch-size", dest="batch_sizes", type=_create_list_parser(int), action="extend", metavar="N", help="(1)")
    backends = "eager, compile, graph or onnx (eager)"
    add("--backend", dest="backends", type=_create_list_parser(str), action="extend", metavar="NAME", help=backends)
    add("--train", action="store_true", help="time a training step instead of inference")
    add("--amp", action="store_true", help="in bfloat16, on a GPU or a CPU that has it")
    add("--device", choices=["cpu", "cuda"], help="(cuda, if there is a GPU)")
    add("--same-kernels", action="store_true", help="give every model the kernels that a CoAtFormer gives itself")
    add("--rounds", type=int, metavar="N", help="turns that each model gets (10)")
    add("--plot", metavar="FILE.png", help="draw time against image size")
    add("--json", action="store_true", dest="as_json", help="print JSON instead of a table")
    parser.set_defaults(command=commands.benchmark)


def _create_list_parser(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_list(text: str) -> list[Any]:
        return [parse(part.strip()) for part in text.split(",")]

    parse_list.__name__ = parse.__name__  # for argparse's message
    return parse_list


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[xX×](\d+))?", text)):
        raise argparse.ArgumentTypeError(f"takes a side such as 224, or height and width such as 800x1344, not {text}")
    return int(match[1]), int(match[2] or match[1])


def add_train(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument
    _add_recipe_options(parser)
    _add_label_options(parser)
    add("--weights", metavar="MODEL|none", help=f"start from {_MODEL}, or from random weights")
    add("--work-dir", metavar="DIR", help="the run's directory (work_dirs/RECIPE)")
    add("--seed", type=int, metavar="N")
    flips_help = "random flips (none with --data, since a flip can change a class; otherwise the recipe's)"
    add("--flips", choices=["none", "horizontal", "vertical", "both"], help=flips_help)
    augment_help = "replace the recipe's augmentation. The flips are set by --flips"
    add("--augment", choices=["none", "light", "strong"], help=augment_help)
    add("--early-stopping-epochs", type=int, metavar="N", help="stop after N epochs without a better validation score")
    add("--resume", nargs="?", const=True, default=False, metavar="CHECKPOINT", help="go on from the last checkpoint")
    add("--auto-scale-lr", action="store_true", help="scale the learning rate instead of accumulating gradients")
    _add_launcher(parser)
    parser.set_defaults(command=commands.train)
    return parser


def add_ablate(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument
    _add_recipe_options(parser)
    variant = "such as attn_fusion=add or mixer=conv,encoder=none; @FILE reads one from each line"
    add("--variants", nargs="+", action="extend", required=True, metavar="KEY=VALUE[,...]", help=variant)
    add("--seeds", nargs="+", action="extend", type=int, metavar="N", help="(0 1 2)")
    add("--work-dir", metavar="DIR", help="the study's directory (work_dirs/ablate_RECIPE)")
    parser.set_defaults(command=commands.ablate)
    return parser


def add_test_config(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a config file, or a recipe's name")
    add("model", metavar="CHECKPOINT", help=_MODEL)
    work_dir_help = "gets a new directory with metrics.json and mmengine's log (%(default)s)"
    add("--work-dir", metavar="DIR", default="work_dirs/tests", help=work_dir_help)
    add("--out", dest="predictions_file", metavar="FILE.pkl", help="save the raw predictions")
    add("--show", action="store_true", help="show each prediction in a window")
    add("--show-dir", metavar="DIR", help="save visualizations of the predictions")
    add("--wait-time", type=float, default=2, metavar="SECONDS", help="for each image that --show shows")
    _add_label_options(parser)
    add("--tta", action="store_true", help="test-time augmentation")
    _add_json(parser)
    _add_config_options(parser)
    _add_launcher(parser)
    parser.set_defaults(command=commands.test)
    return parser


def _add_recipe_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a config file, or a name such as mask_rcnn_coatformer_n")
    add("--epochs", type=int, metavar="N", help="the run's length; warm-up and decay are rescaled")
    add("--batch-size", type=int, metavar="N", help="images in each process's batch")
    add("--amp", action=argparse.BooleanOptionalAction, help="mixed precision (with --data, where there is bfloat16)")
    add("--compile", action="store_true", help="compile the backbone's blocks, with CUDA graphs at a fixed input size")
    _add_config_options(parser)


def _add_config_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", metavar="DIR", help="your own directory, instead of the recipe's dataset")
    _add_size(parser)
    _add_device(parser)
    _add_ignore_index(parser)
    add(
        "--cfg-options",
        nargs="+",
        action=_ConfigOptionsAction,
        metavar="KEY=VALUE",
        help="change settings of the config",
    )


def _add_launcher(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--launcher", choices=["none", "pytorch", "slurm", "mpi"], help="torchrun is recognized without this")
    add("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)


def _add_ignore_index(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ignore-index", type=int, metavar="N", help="the mask value of unlabelled pixels (255)")


def _add_label_options(parser: argparse.ArgumentParser) -> None:
    source_help = "the format, file, directory or CSV column to read labels from, if there are several"
    parser.add_argument("--label-source", metavar="NAME", help=source_help)
    unlabeled_help = "what to do with images that have no YOLO, VOC or labelme file"
    parser.add_argument("--unlabeled-images", choices=["skip", "background"], help=unlabeled_help)


def _add_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size", type=int, metavar="N", help="the crop, or a detector's short side. It turns tiles off"
    )


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="NAME", help="such as cpu or cuda:1 (cuda, if there is a GPU)")


def _add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="the model's config.py, if its heads are not our recipes'")


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", dest="as_json", help="print only the scores, as JSON")
