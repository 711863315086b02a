"""Inference with an MMDetection or MMSegmentation model."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from mmengine.config import ConfigDict
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS, TRANSFORMS, DefaultScope
from PIL import Image
from torch import Tensor, nn

from ...errors import NonFiniteError
from ...openmmlab.configs import find_by_type, translate_config_errors
from ...openmmlab.datasets import ImagePipeline
from ...runtime.torch_arrays import TorchBackend
from ...weights.onnx_network import OnnxNetwork
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ...weights.strict import load_state_dict_strictly
from ...weights.templates import RESIZE_KEYS, create_model_config
from ...weights.tiling import Tiling
from ..base.inference import InferenceModel
from ..whole_network import fold_backbone
from .processing import ImagePreprocessor, Metainfo, OpenMMLabProcessor, PreprocessFn, create_metainfo, resize_pixels

PredictFn = Callable[[Tensor, list[Any]], list[Any]]


class ExportedModel(BaseModel):
    """An ONNX file with the interface of the model that it was exported from, for mmengine's evaluation loop."""

    def __init__(self, file: str, data_preprocessor: Any = None, **_: Any) -> None:
        super().__init__(data_preprocessor)
        self.network = OnnxNetwork(file, None if get_device() == "cuda" else "cpu")

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "predict") -> Any:
        return self.predict(inputs, data_samples)


@TRANSFORMS.register_module()
class ResizeToStaticShape:
    """The resize of prediction, in the evaluation of an ONNX file that has a static shape."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        pixels = resize_pixels(results["img"], self.settings, TorchBackend(torch.device("cpu")))
        metainfo = create_metainfo(results["ori_shape"], pixels.shape[:2], pixels.shape[:2])
        return results | {"img": pixels, "img_shape": pixels.shape[:2], "scale_factor": metainfo["scale_factor"]}


class OpenMMLabModel(InferenceModel):
    processor_class: ClassVar[type[OpenMMLabProcessor]]
    scope: ClassVar[str]
    """The registry scope of the head templates."""
    exported_class: ClassVar[type[ExportedModel]]
    final_steps: ClassVar[list[dict[str, Any]]]
    """The steps of the test pipeline after the resize."""

    preprocess_image: PreprocessFn

    def __init__(
        self, spec: ModelSpec, model_config: dict[str, Any], steps: list[Any] | None, scope: str | None
    ) -> None:
        """`steps` is the test pipeline of a config that the user has named. A stored model needs none."""
        with translate_config_errors(), DefaultScope.overwrite_default_scope(scope):
            super().__init__(spec, revert_sync_batchnorm(MODELS.build(ConfigDict(model_config))))
            if steps is not None:
                self.preprocess_image = functools.partial(_run_pipeline, ImagePipeline(steps), self.module)
        self.tiling = find_tiling(steps)

    @classmethod
    def build(cls, stored: StoredModel, input_spec: ModelSpec, device: torch.device) -> "OpenMMLabModel":
        with translate_config_errors():
            model = cls(stored.require_spec(), cls.create_model_config(stored), None, cls.scope)
            model.preprocess_image = ImagePreprocessor(input_spec, TorchBackend(device))
            model.tiling = input_spec.tiling
        return model

    @classmethod
    def create_model_config(cls, stored: StoredModel) -> dict[str, Any]:
        model_config = create_model_config(stored.require_spec())
        if not stored.onnx_path:
            return model_config
        return {
            "type": cls.exported_class.__name__,
            "file": str(stored.onnx_path),
            "data_preprocessor": model_config["data_preprocessor"],
        }

    @classmethod
    def create_pipeline(cls, spec: ModelSpec) -> list[dict[str, Any]]:
        """Create the test pipeline of an evaluation config."""
        resize = {key: spec.preprocessing[key] for key in RESIZE_KEYS if key in spec.preprocessing}
        if "static_shape" in resize:
            resize["type"] = ResizeToStaticShape.__name__
        else:
            resize |= {"type": "ResizeForTiles" if spec.tiling else "Resize", "scale": tuple(resize["scale"])}
        return [{"type": "LoadImageFromFile"}, resize, *cls.final_steps]

    @staticmethod
    @abstractmethod
    def create_predict_fn(
        module: Any, tiling: Tiling | None, thresholds: list[float] | None, full_outputs: bool = False
    ) -> PredictFn | None:
        """Return an evaluation loop's function that predicts as the `Processor` does, or None for the module's own.

        `full_outputs` requests mmdet's masks or mmseg's logits at the image's resolution.
        """

    @staticmethod
    @abstractmethod
    def create_sample(metainfo: Metainfo) -> Any:
        """Create the library's data sample."""

    @abstractmethod
    def create_network(self, thresholds: list[float] | None) -> Callable[[Tensor, Metainfo], Any]:
        """Return the `network` of the task's `Processor`."""

    @property
    def backbone(self) -> Any:
        return self.module.backbone

    def load_weights(self, stored: StoredModel, device: torch.device) -> None:
        load_state_dict_strictly(self.module, stored.state_dict, stored.source)
        self.module.to(device).eval()
        self.backend = TorchBackend(device)

    def create_processor(self, spec: ModelSpec) -> OpenMMLabProcessor:
        fold_backbone(self.backbone)
        network = self.create_network(spec.thresholds)
        # A detector would discard scores that are NaN, and report no objects.
        output_sums: list[Tensor] = []
        for name, layer in self.module.named_modules():
            if name == "backbone" or (not name.startswith("backbone") and isinstance(layer, nn.Linear | nn.Conv2d)):
                layer.register_forward_hook(functools.partial(_record_output_sums, output_sums))
        checked_network = functools.partial(_run_and_require_finite, network, output_sums)
        return self.processor_class(spec, self.preprocess_image, checked_network, self.tiling, self.backend)

    def preprocess_images(self, *images: Image.Image) -> tuple[Tensor, Any]:
        (image,) = images  # padding would change the results
        inputs, metainfo = self.preprocess_image(image)
        return inputs, [self.create_sample(metainfo)]


def find_tiling(config: Any) -> Tiling | None:
    for step in find_by_type(config, "ResizeForTiles"):
        return Tiling(min(step["scale"]), step["factor"], step["overlap"])
    return None


def _run_pipeline(pipeline: ImagePipeline, module: Any, image: Image.Image) -> tuple[Tensor, Metainfo]:
    batch = module.data_preprocessor(pseudo_collate([pipeline(image)]), False)
    return batch["inputs"], batch["data_samples"][0].metainfo


def _record_output_sums(sums: list[Tensor], _layer: object, _inputs: object, output: Any) -> None:
    sums += [x.sum(dtype=torch.float32) for x in (output if isinstance(output, list | tuple) else [output])]


@torch.no_grad()
def _run_and_require_finite(network: Any, output_sums: list[Tensor], inputs: Tensor, metainfo: Metainfo) -> Any:
    output_sums.clear()
    outputs = network(inputs, metainfo)
    if output_sums and not torch.stack(output_sums).isfinite().all():
        raise NonFiniteError
    return outputs
