"""The score thresholds that a user sets, for all classes or by class name."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from ..data.listing import normalize_unicode
from ..errors import UsageError, format_list, format_suggestion
from ..tasks.registry import get_adapter_class
from ..weights.spec import ModelSpec

Thresholds = float | Mapping[str | None, float]
"""A value for all classes, or values by class name. The key None is for the classes that are not named."""


def apply_thresholds(spec: ModelSpec, thresholds: Thresholds | None) -> ModelSpec:
    """Return `spec` with these thresholds. A class that `thresholds` does not cover keeps the model's own."""
    if thresholds is None:
        return spec
    processor_class = get_adapter_class(spec.task, "processing")
    by_name: Mapping[Any, Any] = thresholds if isinstance(thresholds, Mapping) else {None: thresholds}
    names, adjustable_names = spec.labels.names, set(processor_class.list_threshold_classes(spec))
    indices = {normalize_unicode(name): index for index, name in enumerate(names) if name in adjustable_names}
    values = list(spec.thresholds or [processor_class.default_threshold] * len(names))
    for name, value in sorted(by_name.items(), key=lambda item: item[0] is not None):
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise UsageError(f"--threshold must be from 0 to 1, not {value}")
        if name is None:
            values = [float(value)] * len(names)
        elif (key := normalize_unicode(str(name))) in indices:
            values[indices[key]] = float(value)
        else:
            raise UsageError(
                f"--threshold cannot be set for '{name}'. The classes that have a threshold are: "
                f"{format_list(indices, 20) or 'none'}.{format_suggestion(key, indices)}"
            )
    return replace(spec, thresholds=values)
