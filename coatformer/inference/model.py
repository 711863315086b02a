"""Builds the `InferenceModel` of a stored model."""

from pathlib import Path

from ..runtime.devices import choose_device
from ..tasks.base.inference import InferenceModel
from ..tasks.registry import get_adapter_class
from ..weights.store import StoredModel


def load_inference_model(
    stored: StoredModel, config: str | Path | None = None, size: int | None = None, device: str | None = None
) -> InferenceModel:
    """Build the model from its own spec, or from the config file that the user has named."""
    if config:
        from ..tasks.loading import load_model_from_config  # only this case needs the config machinery

        return load_model_from_config(config, stored, size, choose_device(device))
    model_class = get_adapter_class(stored.require_spec().task, "inference")
    return model_class.from_stored(stored, size, choose_device(device))
