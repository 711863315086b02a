"""The exceptions that stand for a user's mistake."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_PACKAGES = {
    "av": "av",
    "cv2": "opencv-python-headless",
    "filelock": "filelock",
    "numpy": "numpy",
    "onnxruntime": "onnxruntime",
    "PIL": "pillow",
    "pycocotools": "pycocotools",
    "scipy": "scipy",
    "yaml": "pyyaml",
}
"""The package of each module that prediction from an ONNX file may need."""
_DEPENDENCIES = {
    *_PACKAGES,
    *("chardet", "ftfy", "huggingface_hub", "jinja2", "matplotlib", "mmcv", "mmdet", "mmengine", "mmseg", "onnx"),
    *("onnxscript", "platformdirs", "regex", "safetensors", "timm", "torch", "torchvision", "tqdm"),
}


class UsageError(Exception):
    """Something that the user can put right. Commands print the message, without a traceback, and exit with 2."""


class MissingExtraError(UsageError, ModuleNotFoundError):
    def __init__(self, module: str) -> None:
        advice = 'coatformer with its extra. In a checkout, that is: pip install ".[all]"'
        alternative = f"Run `pip install {_PACKAGES[module]}`, or install" if module in _PACKAGES else "Install"
        super().__init__(f"this needs the module {module}, which is not installed. {alternative} {advice}")


class MainProcessError(UsageError):
    """The first process's error, as the other processes get it."""


class DivergedError(UsageError):
    def __init__(self, what: str) -> None:
        advice = "The last checkpoint is untouched. Try a lower rate: --cfg-options optim_wrapper.optimizer.lr=..."
        super().__init__(f"training stopped, because {what}. {advice}")


class NonFiniteError(UsageError):
    def __init__(self, image: object = "an image") -> None:
        super().__init__(f"the model's outputs for {image} are not finite. Its weights may be damaged.")


class UnreadableImageError(UsageError):
    def __init__(self, path: object, reason: str) -> None:
        super().__init__(str(path), reason)
        self.reason = reason

    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Convert the `ImportError` of one of this package's dependencies to a `UsageError`."""
    try:
        yield
    except ImportError as error:
        if (module := (error.name or "").partition(".")[0]) not in _DEPENDENCIES:
            raise
        if isinstance(error, ModuleNotFoundError):
            raise MissingExtraError(module) from error
        advice = " On Debian or Ubuntu, run: apt-get install libgl1 libglib2.0-0" if module == "cv2" else ""
        raise UsageError(f"{module} does not load: {error}.{advice}") from error


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """'a, b, c and 7 more', for a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def pluralize(number: object, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the closest of `known`, with a space before it, or nothing if none is close."""
    close = difflib.get_close_matches(name, list(known))
    return f" Did you mean {format_list(close)}?" if close else ""


def require_integer(option: str, value: object, allowed: range) -> None:
    if value is not None and not (isinstance(value, int) and value in allowed):
        raise UsageError(f"{option} must be a whole number from {allowed[0]} to {allowed[-1]}, not {value}")
