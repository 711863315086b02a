"""The CoAtFormer vision backbone. Importing this package registers its models with timm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .registration import register_with_timm

if TYPE_CHECKING:
    from .models import CoAtFormer
    from .models.compilation import compile_blocks

__version__ = "0.9.0"
__all__ = ["CoAtFormer", "compile_blocks"]

_MODULES = {"CoAtFormer": ".models", "compile_blocks": ".models.compilation"}

register_with_timm()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
