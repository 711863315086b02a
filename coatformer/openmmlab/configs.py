"""Traversing MMEngine configs, and reporting their errors."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from ..errors import UsageError


@contextlib.contextmanager
def translate_config_errors() -> Iterator[None]:
    """Convert an exception raised while building from a config to `UsageError`, and suppress standard output."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except UsageError:
        raise
    except (TypeError, ValueError, LookupError, AssertionError, AttributeError, ImportError) as error:
        raise UsageError(f"the config cannot be built. {type(error).__name__}: {error}") from error


def iter_dicts(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in nested dicts and lists, outermost first."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_dicts(item)


def find_by_type(value: Any, *types: str) -> list[dict[str, Any]]:
    """Return the nested dicts whose `type` is one of `types`."""
    return [sub_config for sub_config in iter_dicts(value) if sub_config.get("type") in types]
