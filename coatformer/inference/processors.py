"""Creates the `Processor` of a MODEL argument. That of an ONNX file is created without PyTorch."""

from pathlib import Path

from ..errors import UsageError
from ..tasks.base.processing import Processor
from ..tasks.registry import get_adapter_class
from ..weights.onnx_network import OnnxNetwork
from .thresholds import Thresholds, apply_thresholds


def load_processor(
    model: str | Path, device: str | None, threshold: Thresholds | None, size: int | None, config: str | Path | None
) -> Processor:
    path = Path(str(model).removeprefix("local-dir:")).expanduser()
    if path.suffix == ".onnx" and not (path.is_dir() or config or str(model).startswith("hf-hub:")):
        return _load_onnx_processor(path, device, threshold, size)
    from ..weights.store import open_model  # these two import PyTorch
    from .model import load_inference_model

    inference_model = load_inference_model(open_model(model), config, size, device)
    return inference_model.create_processor(apply_thresholds(inference_model.spec, threshold))


def _load_onnx_processor(path: Path, device: str | None, threshold: Thresholds | None, size: int | None) -> Processor:
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    network = OnnxNetwork(path, device)
    network.spec.require_head(path)
    spec = apply_thresholds(network.spec, threshold)
    processor_class: type[Processor] = get_adapter_class(spec.task, "processing")
    if size is not None:
        processor_class.validate_input_size(size)
        if network.static_shape and (spec.tiling or size != min(network.static_shape)):
            raise network.create_size_error()
    processor = processor_class.from_onnx(network, spec.with_size(size) if size else spec)
    processor.spec = spec  # as for a PyTorch model, it describes the stored model
    return processor
