"""The pretrained tags: which weights each size has, and their preprocessing and terms."""

from pathlib import Path
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import generate_default_cfgs

_T_TAG = "graft_pico_mix130k_research"
GROWN_TAG = _T_TAG.replace("graft", "grown")  # a tag identifies one set of weights, so it changes with T's
_T = f"coatformer_t.{_T_TAG}"
_N = "coatformer_n.graft_atto_mix130k_research"
_TEACHERS = ("convnext_pico.d1_in1k", "convnext_tiny.in12k_ft_in1k", "vit_small_patch14_dinov2.lvd142m")
_PHOTOS = "training photos of ImageNet and COCO, and Stanford Dogs"


def _create_config(size: int = 224, crop_pct: float = 0.875, **overrides: Any) -> dict[str, Any]:
    return {
        "num_classes": 1000,
        "input_size": (3, size, size),
        "pool_size": (size // 32, size // 32),
        "crop_pct": crop_pct,
        "interpolation": "bicubic",
        "mean": IMAGENET_DEFAULT_MEAN,
        "std": IMAGENET_DEFAULT_STD,
        "first_conv": "stem.first.conv",
        "classifier": "head.fc",
        "license": "apache-2.0",
    } | overrides


def _create_bundled_config(name: str, donor: str) -> dict[str, Any]:
    teachers = ", ".join(dict.fromkeys([donor, *_TEACHERS]))
    origin = f"Grafted from {donor}, and distilled from {teachers} (all Apache-2.0), on {_PHOTOS}."
    return _create_config(
        crop_pct=0.95,
        file=str(Path(__file__).with_name(f"{name}.safetensors")),
        description=f"A classifier of ImageNet's 1,000 classes. {origin} Not the paper's weights.",
        license="research-only",
        notes=(origin,),
    )


_T_CONFIG = _create_bundled_config(_T, "convnext_pico.d1_in1k")
_GROWN_DESCRIPTION = f"The weights of {_T}, grown to this size. They are no more accurate than T until trained."
_GROWN_CONFIG = _T_CONFIG | {"description": _GROWN_DESCRIPTION, "notes": (_GROWN_DESCRIPTION, *_T_CONFIG["notes"])}

# A size's first tag that has weights is its default. S, B and L read T's file.
default_cfgs = generate_default_cfgs(
    {
        _N: _create_bundled_config(_N, "convnext_atto.d2_in1k"),
        _T: _T_CONFIG,
        **{f"coatformer_{size}.{GROWN_TAG}": _GROWN_CONFIG for size in "sbl"},
        **{f"coatformer_{size}.untrained": _create_config() for size in "ntsb"},
        "coatformer_l.untrained": _create_config(384, crop_pct=1.0),
    }
)
