"""Device selection."""

import torch

from ..errors import UsageError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the named device. The default is a CUDA GPU if one is available, and otherwise the CPU.

    Apple's `mps` is used only when it is named: mmdet cannot index with its tensors, and it lacks UperNet's pooling.
    """
    if not name:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"cannot use the device {name}: {str(error).splitlines()[0].partition('. ')[0]}") from error
    return device
