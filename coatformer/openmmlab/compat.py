"""Process-wide patches that make mmengine work with current setuptools and PyTorch.

The package lookup is patched only where `pkg_resources` is missing. The config lookup and the `torch.load` allowlist
are always installed.
"""

import codecs
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mmengine.config.config
import numpy as np
import torch
from mmengine.config.utils import _get_external_cfg_path
from mmengine.logging import HistoryBuffer

from ..errors import MissingExtraError

_IMPORT_NAMES = {"mmsegmentation": "mmseg"}


def install_patches() -> None:
    if find_spec("pkg_resources") is None:  # which mmengine uses to find `mmdet::` and `mmseg::` config bases
        mmengine.config.config.is_installed = lambda package: bool(_get_installed_path(package))
        mmengine.config.config.get_installed_path = _get_installed_path
    mmengine.config.config._get_external_cfg_path = _get_config_path
    _allow_mmengine_checkpoints()


def _get_config_path(package_path: str, name: str) -> str:
    """Try the path directly: mmengine's search of the package's model index takes half a second per base config."""
    path = Path(package_path, ".mim", "configs", name)
    return str(path) if path.is_file() else _get_external_cfg_path(package_path, name)


def _get_installed_path(package: str) -> str:
    spec = find_spec(_IMPORT_NAMES.get(package, package))
    if spec is None or spec.origin is None:
        raise MissingExtraError(package)
    return str(Path(spec.origin).parent)


def _allow_mmengine_checkpoints() -> None:
    """Allow `torch.load(weights_only=True)` to unpickle the log history in mmengine's checkpoints."""
    reconstructors = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    dtypes = [type(np.dtype(code)) for code in "?BbhilqHILQefd"]
    safe_globals: list[Any] = [HistoryBuffer, Counter, codecs.encode, np.ndarray, np.dtype, *dtypes, *reconstructors]
    safe_globals += [(function, f"numpy.core.multiarray.{function.__name__}") for function in reconstructors]  # type: ignore[union-attr]
    torch.serialization.add_safe_globals([*safe_globals, (_get_history_statistic, "builtins.getattr")])


def _get_history_statistic(owner: Any, name: str) -> Any:
    """A restricted `getattr` for unpickling. The builtin would let a checkpoint execute arbitrary code."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise ValueError(f"the checkpoint accesses the attribute {name!r}, which is not allowed")
    return getattr(HistoryBuffer, name)
