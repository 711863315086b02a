"""Adapting an MMDetection or MMSegmentation config."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from mmengine.config import Config

from ...data.description import Labels
from ...engine.recipes import find_literal_values
from ...errors import UsageError
from ...openmmlab.backbone import CoAtFormerBackbone
from ...openmmlab.configs import find_by_type, iter_dicts
from ...weights.network import get_network_kwargs
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ...weights.templates import create_model_config, find_template_kind, remove_training_keys, to_plain_values
from ...weights.tiling import Tiling
from ..base.config import ConfigAdapter, create_runner_config
from ..sizes import RESIZE_TYPES
from .inference import OpenMMLabModel, find_tiling

_OPTIONAL_RESIZE_KEYS = ("interpolation", "factor", "overlap")


class OpenMMLabConfig(ConfigAdapter):
    model_class: ClassVar[type[OpenMMLabModel]]
    custom_kind: ClassVar[str]
    """The `ModelSpec.kind` of a model that no head template describes."""
    pads_batches = True

    @property
    def evaluation_loaders(self) -> list[Any]:
        return [self.cfg[key] for key in ("val_dataloader", "test_dataloader") if self.cfg.get(key)]

    @property
    def tiling(self) -> Tiling | None:
        return find_tiling(self.evaluation_loaders)

    @classmethod
    def create_test_config(cls, stored: StoredModel) -> Config:
        model_class = cls.model_class
        pipeline = model_class.create_pipeline(stored.require_spec())
        return create_runner_config(model_class.create_model_config(stored), pipeline, model_class.scope, num_workers=4)

    def create_spec(self, labels: Labels) -> ModelSpec:
        model_config = self.cfg.model.to_dict()
        backbone, heads = model_config.pop("backbone", {}), to_plain_values(model_config)
        loader = self.cfg.get("val_dataloader") or self.cfg.get("test_dataloader")
        resize_steps = find_by_type(loader, *RESIZE_TYPES)
        preprocessing = heads.pop("data_preprocessor", None) or {}
        for step in resize_steps[:1]:
            preprocessing |= {"scale": step.get("scale"), "keep_ratio": step.get("keep_ratio", False)}
            preprocessing |= {key: step[key] for key in _OPTIONAL_RESIZE_KEYS if key in step}
        architecture = backbone.get("model_name", "other").partition(".")[0]  # a later timm may not know the tag
        model_args = get_network_kwargs(backbone) if "model_name" in backbone else {}

        kind = find_template_kind(model_config["type"])
        if kind and "model_name" in backbone and len(resize_steps) == 1 and not find_by_type(loader, "Pad"):
            spec = ModelSpec(kind, architecture, labels, preprocessing, model_args, heads)
            rebuilt = create_model_config(spec) | {"backbone": None}
            if remove_training_keys(rebuilt) == remove_training_keys(model_config | {"backbone": None}):
                return spec
        keys = ("scale", *_OPTIONAL_RESIZE_KEYS, *(("mean", "std") if preprocessing.get("bgr_to_rgb") else ()))
        preprocessing = {key: preprocessing[key] for key in keys if preprocessing.get(key)}
        return ModelSpec(self.custom_kind, architecture, labels, preprocessing, model_args)

    def build_inference_model(self, spec: ModelSpec) -> OpenMMLabModel:
        return self.model_class(spec, self.cfg.model, self.test_pipeline, self.cfg.get("default_scope"))

    def set_input_size(self, size: int | Tiling) -> None:
        super().set_input_size(size)
        for step in find_by_type(self.evaluation_loaders, *RESIZE_TYPES):
            step.pop("factor", None)
            step.pop("overlap", None)
            step["type"] = "Resize"
            if isinstance(size, Tiling):
                step.update(type="ResizeForTiles", factor=size.factor, overlap=size.overlap)
        for dataset in iter_dicts(self.evaluation_loaders) if isinstance(size, Tiling) else ():
            if "pipeline" in dataset:
                dataset["pipeline"] = [step for step in dataset["pipeline"] if step["type"] != "Pad"]

    def adapt_to_backbone(self) -> None:
        """Set the input channels of the modules that read the backbone's feature maps."""
        if self.backbone.get("type") != "CoAtFormerBackbone":
            return
        with torch.device("meta"):
            name = self.backbone.get("model_name", "coatformer_t")
            channels = CoAtFormerBackbone(name, **get_network_kwargs(self.backbone)).out_channels
        model_config = self.cfg.model
        for module_key in ["neck"] if model_config.get("neck") else ["decode_head", "auxiliary_head", "panoptic_head"]:
            configs = model_config.get(module_key) or []
            configs = [configs] if isinstance(configs, dict) else configs
            for config in configs[:1] if module_key == "neck" else configs:  # necks run in sequence
                is_multi_scale = isinstance(config.get("in_channels"), list | tuple)
                index = config.get("in_index", range(len(channels)) if is_multi_scale else -1)
                in_channels = channels[index] if isinstance(index, int) else [channels[i] for i in index]
                self._set_channels(module_key, config, "in_channels", in_channels)
                if config.get("c1_in_channels"):  # DeepLabV3+
                    self._set_channels(module_key, config, "c1_in_channels", channels[0])

    def _set_channels(self, module_key: str, config: dict[str, Any], key: str, channels: int | list[int]) -> None:
        """Replace an inherited value. One that the user has set must match the backbone."""
        current = list(config[key]) if isinstance(config.get(key), tuple) else config.get(key)
        if current == channels:
            return
        is_overridden = any(override.startswith(f"model.{module_key}.{key}") for override in self.overrides)
        has_other_backbone = any(override.startswith("model.backbone") for override in self.overrides)
        is_in_file = not has_other_backbone and current in find_literal_values(self.cfg, key)
        if current is not None and (is_overridden or is_in_file):
            raise UsageError(
                f"model.{module_key}.{key} is {current}, but the backbone gives {channels}. Set it to that."
            )
        config[key] = channels

    def set_num_classes(self, num_classes: int, with_mask: bool) -> None:
        for head in iter_dicts(self.cfg.model):
            if "num_things_classes" in head:
                head.update(num_things_classes=num_classes, num_stuff_classes=0)
            elif "num_classes" in head and head.get("type") != "RPNHead":
                head["num_classes"] = num_classes
            for loss_key in [key for key in head if key.startswith("loss")]:
                for loss in iter_dicts(head[loss_key]):
                    _resize_class_weights(loss, loss_key, num_classes)

    def set_normalization(self, spec: ModelSpec) -> None:
        preprocessor, normalization = self.cfg.model.get("data_preprocessor") or {}, spec.normalization
        if "mean" in preprocessor and "model_name" in self.backbone and normalization:
            preprocessor.update({key: [round(255 * x, 6) for x in values] for key, values in normalization.items()})
            preprocessor["bgr_to_rgb"] = not (spec.is_bgr or preprocessor.get("rgb_to_bgr"))

    def set_test_preprocessing(self, spec: ModelSpec) -> None:
        if "interpolation" in spec.preprocessing:
            for step in find_by_type(self.cfg.test_dataloader, "Resize"):
                step["interpolation"] = spec.preprocessing["interpolation"]

    def set_augmentation(self, level: str) -> None:
        """Each training pipeline keeps only the steps that load, flip, pad and pack."""
        resize_steps = find_by_type(self.evaluation_loaders, *RESIZE_TYPES)
        owners = [
            (config, key)
            for config in iter_dicts([self.cfg.train_dataloader, self.cfg.get("custom_hooks")])
            for key in ("pipeline", "switch_pipeline")  # RTMDet switches to the second for its last epochs
            if any(step["type"].startswith("Pack") for step in config.get(key) or ())
        ]
        if not (resize_steps and owners):
            raise UsageError(f"--augment {level} needs a Resize step in validation, and a Pack step in training")
        resize = {"scale": tuple(resize_steps[0]["scale"]), "keep_ratio": resize_steps[0].get("keep_ratio", False)}
        for config, key in owners:
            steps = config[key]
            config[key] = [
                *(step for step in steps if step["type"].startswith("Load")),
                *self.create_augmentation(level, resize, steps),
                *(step for step in steps if step["type"] == "RandomFlip"),
                *(step for step in steps if step["type"].startswith(("Pad", "Pack"))),
            ]

    @abstractmethod
    def create_augmentation(self, level: str, resize: dict[str, Any], steps: list[Any]) -> list[dict[str, Any]]:
        """Return the steps of `level`. `resize` has validation's arguments, and `steps` is the current pipeline."""


def _resize_class_weights(loss: dict[str, Any], loss_key: str, num_classes: int) -> None:
    """`loss_cls` has one further weight, for the background."""
    weights, expected_count = loss.get("class_weight"), num_classes + (loss_key == "loss_cls")
    if not isinstance(weights, list | tuple) or len(weights) == expected_count:
        return
    if len(set(weights[:-1])) > 1 or loss_key != "loss_cls":
        raise UsageError(
            f"the data has {num_classes} classes, so class_weight in the config's {loss_key} needs {expected_count} "
            f"values, not {len(weights)}. Change it, or set it to None."
        )
    loss["class_weight"] = [weights[0]] * num_classes + [weights[-1]]
