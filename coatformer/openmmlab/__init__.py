"""CoAtFormer for MMDetection and MMSegmentation.

Import this before `mmdet`, `mmseg` or `Config.fromfile`. It makes them work on current PyTorch without a compiler, and
registers the backbone, the optimizer groups, and the dataset, transforms, loss and scheduler that saved configs name.
"""

from importlib.util import find_spec

from ..errors import MissingExtraError

if missing := [name for name in ("mmengine", "mmcv") if find_spec(name) is None]:
    raise MissingExtraError(missing[0])

from . import compat, ops

compat.install_patches()
ops.install_extension()

from . import backbone, cyclical, datasets, loss, optim  # noqa: E402, F401
