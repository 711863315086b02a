"""A model directory's `config.json`: plain values that say how to rebuild a model, and that can name no code.

An ONNX file holds the same values, and is read without timm. So `timm_catalog` is imported only where it is needed.
"""

import math
import re
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, NamedTuple, get_args

from ..data.description import Alpha, Labels, Pixels
from ..errors import UsageError
from .origin import Origin
from .tiling import Tiling

FORMAT_VERSION = 2
VALID_SIZES = range(32, 4097)


class Kind(NamedTuple):
    task: str
    """The name of its package in `tasks/`. This registers the task."""
    hub_task: str
    is_timm: bool = False
    """Whether the model is a timm network and nothing more. Its directory is then in timm's format too."""
    needs_config: bool = False
    """Whether its heads are the user's own, which only their config can build."""


KINDS = {
    "classify": Kind("classification", "image-classification", is_timm=True),
    "backbone": Kind("distillation", "image-feature-extraction", is_timm=True),
    "mask_rcnn": Kind("detection", "object-detection"),
    "cascade_mask_rcnn": Kind("detection", "object-detection"),
    "detector": Kind("detection", "object-detection", needs_config=True),
    "upernet": Kind("segmentation", "image-segmentation"),
    "segmenter": Kind("segmentation", "image-segmentation", needs_config=True),
}
CLASSIFIER_PREPROCESSING = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")

# Through these a model's settings could reach mmengine's registries.
_REGISTRY_KEYS = {"type", "init_cfg", "_scope_"}
# The only types that `model_args` may name: MMCV's plain layers.
_LAYER_TYPES = {
    "norm_cfg": ("BN", "BN2d", "SyncBN", "GN", "LN", "LN2d", "IN", "IN2d"),
    "act_cfg": ("GELU", "ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SiLU", "Swish", "HSwish", "Sigmoid", "Tanh"),
}


@dataclass
class ModelSpec:
    """Everything about a trained model but its weights. docs/models.md describes the fields."""

    kind: str
    architecture: str
    labels: Labels
    preprocessing: dict[str, Any]
    model_args: dict[str, Any] = field(default_factory=dict)
    heads: dict[str, Any] = field(default_factory=dict)
    split: dict[str, Any] | None = None
    origin: Origin = field(default_factory=Origin)
    pixels: Pixels = field(default_factory=Pixels)
    thresholds: list[float] | None = None
    exported_descriptions: dict[str, str] | None = None
    """The `label_descriptions` in an ONNX file. None for any other model, whose descriptions are timm's."""

    @property
    def task(self) -> str:
        return KINDS[self.kind].task

    @property
    def is_timm(self) -> bool:
        return KINDS[self.kind].is_timm

    @property
    def size(self) -> int | None:
        """What `--size` was, or would have been."""
        sides = self.preprocessing.get("input_size") or self.preprocessing.get("scale")
        return min(sides[-2:]) if sides else None

    @property
    def needs_config(self) -> bool:
        return KINDS[self.kind].needs_config

    @property
    def tiling(self) -> Tiling | None:
        if not (self.size and "factor" in self.preprocessing):
            return None
        return Tiling(self.size, self.preprocessing["factor"], self.preprocessing.get("overlap", 0))

    def require_head(self, source: object) -> None:
        if not self.labels.names:
            raise UsageError(
                f"{source} is a backbone alone, with no head to predict with. Pass it to `train` as --weights."
            )

    def with_size(self, size: int) -> "ModelSpec":
        """Return a copy whose input is scaled to `size`, without tiling."""
        preprocessing = {key: value for key, value in self.preprocessing.items() if key not in ("factor", "overlap")}
        for key in preprocessing.keys() & {"input_size", "scale"}:
            sides = preprocessing[key][-2:]
            preprocessing[key] = [*preprocessing[key][:-2], *(round(side * size / min(sides)) for side in sides)]
        return replace(self, preprocessing=preprocessing)

    def with_static_shape(self, height: int, width: int) -> "ModelSpec":
        """Return a copy whose input, or each of whose tiles, fits this shape."""
        preprocessing = dict(self.preprocessing)
        if self.is_timm:
            preprocessing["input_size"] = [3, height, width]
        elif tiling := self.tiling:
            if height != width:
                raise UsageError(f"this model predicts in square tiles, so --size cannot be {height}x{width}")
            preprocessing |= {"scale": [width, height], "overlap": min(tiling.overlap, width // 2)}
        else:
            del preprocessing["scale"]
            preprocessing["static_shape"] = [height, width]
        return replace(self, preprocessing=preprocessing)

    def without_image_hashes(self) -> "ModelSpec":
        """Return a copy for distribution. With the hashes, anyone could prove that an image was trained on."""
        split = self.split and {key: value for key, value in self.split.items() if key not in ("trained", "witnesses")}
        return replace(self, split=split)

    @property
    def is_bgr(self) -> bool:
        """Whether the network, `mean` and `std` have the channel order in which OpenMMLab loads images."""
        swaps_channels = self.preprocessing.get("bgr_to_rgb") or self.preprocessing.get("rgb_to_bgr")
        return not (self.is_timm or self.needs_config or swaps_channels)

    @property
    def pad_value(self) -> float:
        """The value, after normalization, with which a detector's or a segmenter's input is padded."""
        return self.preprocessing.get("pad_value") or self.preprocessing.get("pad_val") or 0

    @property
    def normalization(self) -> dict[str, list[float]]:
        """`mean` and `std`, where they are stored, for pixels from 0 to 1. OpenMMLab counts them from 0 to 255."""
        unit, stored_values = 1 if self.is_timm else 255, self.preprocessing
        return {
            key: [round(value / unit, 8) for value in stored_values[key]]
            for key in ("mean", "std")
            if key in stored_values
        }

    @property
    def label_descriptions(self) -> dict[str, str]:
        """For a model of ImageNet's classes, each WordNet id's description, as in "tench, Tinca tinca". Else empty."""
        descriptions = self.exported_descriptions
        if descriptions is None:
            from .timm_catalog import get_imagenet_descriptions

            descriptions = get_imagenet_descriptions(len(self.labels.names))
        return descriptions if descriptions and set(self.labels.names) == descriptions.keys() else {}

    def get_caption(self, name: str) -> str:
        """Return the text with which a visualization labels the class `name`."""
        descriptions = self.label_descriptions
        return descriptions[name].partition(",")[0] if descriptions else name

    def to_json(self) -> dict[str, Any]:
        labels = self.labels
        content = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "architecture": self.architecture,
            "model_args": self.model_args,
            "num_classes": len(labels.names),
            "label_names": labels.names,
            "split": self.split,
            "origin": asdict(self.origin),
            "pixels": asdict(self.pixels),
            "thresholds": self.thresholds,
        }
        if self.label_descriptions:
            content["label_descriptions"] = self.label_descriptions
        if self.is_timm:
            from .timm_catalog import get_layer_settings

            layers = get_layer_settings(self.architecture)
            return content | {"pretrained_cfg": self.preprocessing | layers | {"num_classes": len(labels.names)}}
        content |= {"ignore_index": labels.ignore, "colour_masks": labels.colour_masks, "palette": labels.palette}
        return content | {"label_values": labels.values, "preprocessing": self.preprocessing, "heads": self.heads}

    @classmethod
    def from_json(cls, content: Any, source: str, is_exported: bool = False) -> "ModelSpec":
        """Read what `to_json`, or timm for a classifier, wrote. `is_exported` is for an ONNX file's metadata."""
        try:
            if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
                raise UsageError(
                    f"{source} has format version {content['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade coatformer."
                )
            spec = cls._parse_json(content)
            if is_exported:
                spec.exported_descriptions = dict(content.get("label_descriptions", {}))
                spec._validate_values(_REGISTRY_KEYS)  # no timm network is built from it
            else:
                spec._add_pretrained_origin(content)
                spec.validate()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"{source} does not describe a model that can be loaded: {cause}") from error
        return spec

    @classmethod
    def _parse_json(cls, content: dict[str, Any]) -> "ModelSpec":
        kind = content.get("kind") or ("classify" if content["num_classes"] else "backbone")
        names = content.get("label_names") or range(content["num_classes"])
        if isinstance(names, dict):
            names = [names.get(str(i), i) for i in range(content["num_classes"])]
        labels = Labels([str(name) for name in names])
        if kind not in KINDS:
            raise ValueError(f"the kind {kind!r} is unknown")
        if KINDS[kind].is_timm:
            stored_values = content["pretrained_cfg"]
            preprocessing = {
                key: stored_values[key] for key in CLASSIFIER_PREPROCESSING if stored_values.get(key) is not None
            }
        else:
            preprocessing = content["preprocessing"]
            labels.values = [int(value) for value in content["label_values"]]
            labels.ignore, labels.palette = content.get("ignore_index"), content.get("palette")
            labels.colour_masks = bool(content.get("colour_masks"))
        model_args, heads = dict(content.get("model_args") or {}), dict(content.get("heads") or {})
        model_args.pop("num_classes", None)
        split, origin = content.get("split"), Origin.from_json(content.get("origin") or {})
        pixels, thresholds = Pixels(**content.get("pixels", {})), content.get("thresholds")
        return cls(
            kind, content["architecture"], labels, preprocessing, model_args, heads, split, origin, pixels, thresholds
        )

    def _add_pretrained_origin(self, content: dict[str, Any]) -> None:
        """timm's own directories name the weights that they descend from."""
        from .migrations import get_pretrained_terms
        from .timm_catalog import get_imagenet_descriptions

        tagged_name = f"{content['architecture']}.{content.get('pretrained_cfg', {}).get('tag')}"
        if get_pretrained_terms(tagged_name):
            self.origin.sources = [tagged_name]
            if not content.get("label_names"):
                self.labels.names = list(get_imagenet_descriptions(content["num_classes"])) or self.labels.names

    def validate(self) -> None:
        """Raise ValueError for anything but sizes, switches and single words, and for an unknown architecture."""
        from .timm_catalog import CREATE_MODEL_KEYS, is_model

        if not ((is_model(self.architecture) or self.needs_config) and re.fullmatch(r"[\w.]+", self.architecture)):
            raise ValueError(f"{self.architecture!r} is not a timm model")
        self._validate_values(_REGISTRY_KEYS | CREATE_MODEL_KEYS)

    def _validate_values(self, reserved_keys: set[str]) -> None:
        if self.labels.values is not None and len(self.labels.values) != len(self.labels.names):
            raise ValueError("label_values and label_names differ in length")
        if self.thresholds and [0 <= value <= 1 for value in self.thresholds] != [True] * len(self.labels.names):
            raise ValueError("thresholds must have one value from 0 to 1 for each class")
        low, high, alpha = astuple(self.pixels)
        if alpha not in get_args(Alpha) or not low < (math.inf if high is None else high):
            raise ValueError(f"{self.pixels} is not a range and a background")
        model_args = dict(self.model_args)
        for key in model_args.keys() & _LAYER_TYPES.keys():
            model_args[key] = layer_config = dict(model_args[key])
            if layer_config.pop("type", None) not in _LAYER_TYPES[key]:
                raise ValueError(f"the type of {key} is not one of {', '.join(_LAYER_TYPES[key])}")
        for values in (model_args, self.heads, self.preprocessing):
            _validate_plain_value(values, reserved_keys)


def _validate_plain_value(value: Any, reserved_keys: set[str], key: str = "") -> None:
    if key in reserved_keys or key.startswith("_"):
        raise ValueError(f"the setting {key!r} is not allowed")
    if isinstance(value, dict):
        for name, item in value.items():
            _validate_plain_value(item, reserved_keys, name)
    elif isinstance(value, list | tuple):
        for item in value:
            _validate_plain_value(item, reserved_keys, key)
    elif not (
        value is None or isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"\w*", value))
    ):
        raise ValueError(f"{key} is {value!r}, which is not a number or a single word")
