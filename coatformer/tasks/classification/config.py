"""Adapting a config whose `model.backbone` is a `WholeNetwork`, and whose pipelines are a `TimmTransform`."""

from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import MODELS, DefaultScope

from ...data.description import Labels
from ...engine.recipes import DATALOADER_KEYS
from ...errors import UsageError
from ...openmmlab.configs import find_by_type
from ...openmmlab.datasets import ImagePipeline
from ...weights.network import get_network_kwargs, has_fixed_size
from ...weights.spec import CLASSIFIER_PREPROCESSING, ModelSpec
from ...weights.store import StoredModel
from ..base.config import ConfigAdapter, create_runner_config
from ..sizes import get_input_size
from .inference import Classifier
from .model import ExportedClassifier, TimmClassifier

# Arguments of `timm.data.create_transform`.
_NO_AUGMENTATION = {
    "scale": (1.0, 1.0),
    "ratio": (1.0, 1.0),
    **dict.fromkeys(["color_jitter", "color_jitter_prob", "auto_augment"]),
    **dict.fromkeys(["re_prob", "grayscale_prob", "gaussian_blur_prob"], 0.0),
}
_AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "light": {"scale": (0.5, 1.0), "ratio": (3 / 4, 4 / 3), "color_jitter": 0.2},
    "strong": {
        "scale": (0.25, 1.0),
        "ratio": (3 / 4, 4 / 3),
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "re_prob": 0.25,
        "re_mode": "pixel",
    },
}


class ClassificationConfig(ConfigAdapter):
    model_class = Classifier

    @property
    def transforms(self) -> list[dict[str, Any]]:
        return find_by_type([*map(self.cfg.get, DATALOADER_KEYS)], "TimmTransform")

    @staticmethod
    def matches_model(model_config: ConfigDict) -> bool:
        return model_config.get("type") == TimmClassifier.__name__

    @classmethod
    def create_test_config(cls, stored: StoredModel) -> Config:
        spec = stored.require_spec()
        model_config: dict[str, Any] = {"type": ExportedClassifier.__name__, "file": str(stored.onnx_path)}
        if not stored.onnx_path:
            backbone = {"model_name": spec.architecture, **spec.model_args}
            model_config = {
                "type": TimmClassifier.__name__,
                "backbone": backbone,
                "num_classes": len(spec.labels.names),
            }
        pipeline = [{**spec.preprocessing, "type": "TimmTransform"}]
        collate_fn = {"type": "default_collate"}
        return create_runner_config(model_config, pipeline, batch_size=128, num_workers=8, collate_fn=collate_fn)

    def create_spec(self, labels: Labels) -> ModelSpec:
        steps = find_by_type(self.cfg.get("val_dataloader") or self.cfg.get("test_dataloader"), "TimmTransform")
        if len(steps) != 1:
            raise ValueError("its validation pipeline is not one TimmTransform")
        preprocessing = {key: steps[0][key] for key in CLASSIFIER_PREPROCESSING if key in steps[0]}
        if isinstance(size := preprocessing["input_size"], int):
            preprocessing["input_size"] = [3, size, size]
        architecture = self.backbone.model_name.partition(".")[0]  # a later timm may not know the tag
        kind = "classify" if labels.names else "backbone"
        return ModelSpec(kind, architecture, labels, preprocessing, get_network_kwargs(self.backbone.to_dict()))

    def build_inference_model(self, spec: ModelSpec) -> Classifier:
        with DefaultScope.overwrite_default_scope(self.cfg.get("default_scope")):
            network, pipeline = MODELS.build(self.cfg.model).backbone, ImagePipeline(self.test_pipeline)
        return self.model_class(spec, network, lambda image: pipeline(image)["inputs"])

    def adapt_to_backbone(self) -> None:
        if has_fixed_size(self.backbone.get("model_name", "")):
            self.backbone.setdefault("img_size", get_input_size(self.cfg))

    def set_num_classes(self, num_classes: int, with_mask: bool) -> None:
        self.cfg.model.num_classes = num_classes

    def set_normalization(self, spec: ModelSpec) -> None:
        for step in self.transforms:
            step.update(spec.normalization)

    def set_test_preprocessing(self, spec: ModelSpec) -> None:
        crop = {key: value for key, value in spec.preprocessing.items() if key in ("crop_mode", "crop_pct")}
        for step in find_by_type(self.cfg.test_dataloader, "TimmTransform"):
            step.update(crop)

    def set_augmentation(self, level: str) -> None:
        if not (steps := [step for step in self.transforms if step.get("is_training")]):
            raise UsageError(f"--augment {level} needs a TimmTransform with is_training=True in the training pipeline")
        for step in steps:
            step.update(_NO_AUGMENTATION | _AUGMENTATIONS[level])
        if level != "strong" and self.cfg.model.get("mixup"):
            self.cfg.model.mixup = None


ADAPTER = ClassificationConfig
