"""A file that `export` wrote: its `ModelSpec`, and its graph as a function of NumPy arrays."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import NonFiniteError, UsageError
from ..runtime.arrays import ArrayBackend, Shape
from .spec import ModelSpec

INPUT_NAME = "image"


def read_exported_spec(path: Path, metadata: Mapping[str, str]) -> ModelSpec:
    try:
        content = json.loads(metadata["config"])
    except (KeyError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged, or was not written by this release's `export`. Export the model again."
        ) from error
    return ModelSpec.from_json(content, str(path), is_exported=True)


class OnnxNetwork:
    """`device` is as for `open_session`."""

    def __init__(self, path: str | Path, device: str | None = None) -> None:
        from ..runtime.onnx_session import open_session  # only exported files need ONNX Runtime

        self.path = Path(path)
        try:
            self.session = open_session(self.path, device)
        except UsageError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no other base class
            reason = " ".join(str(error).split())
            raise UsageError(f"{path} is damaged, or ONNX Runtime cannot run it: {reason}") from error
        self.spec = read_exported_spec(self.path, self.session.get_modelmeta().custom_metadata_map)
        self.output_names = [output.name for output in self.session.get_outputs()]
        batch_size, _, height, width = self.session.get_inputs()[0].shape
        self.supports_batches = batch_size != 1
        self.static_shape: Shape | None = (height, width) if isinstance(height, int) else None

    def compute_outputs(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        """`inputs` is a batch (images, 3, height, width). Raises `NonFiniteError` if an output is not finite."""
        if len(inputs) > 1 and not self.supports_batches:
            outputs = [self.compute_outputs(image[None]) for image in inputs]
            return {name: np.concatenate([output[name] for output in outputs]) for name in self.output_names}
        try:
            arrays = self.session.run(None, {INPUT_NAME: inputs})
        except Exception as error:
            raise UsageError(f"{self.path} fails on an input of {inputs.shape}: {error}") from error
        if not all(np.isfinite(array).all() for array in arrays):
            raise NonFiniteError
        return dict(zip(self.output_names, arrays, strict=True))

    def pad_to_static_shape(self, inputs: np.ndarray, image_shape: Shape) -> np.ndarray:
        """If the graph has a static shape, replace the padding of `inputs` beyond `image_shape` with that shape's."""
        if not self.static_shape:
            return inputs
        height, width = image_shape
        if height > self.static_shape[0] or width > self.static_shape[1]:
            raise self.create_size_error()
        return ArrayBackend().pad_to_shape(inputs[..., :height, :width], self.static_shape, self.spec.pad_value)

    def create_size_error(self) -> UsageError:
        shape = "×".join(map(str, self.static_shape or ()))
        return UsageError(f"{self.path} has the static input shape {shape}, so --size cannot change it")
