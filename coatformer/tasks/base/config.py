"""The config job: adapting a config to an input size, classes and weights, and converting it to and from a spec."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from mmengine.config import Config, ConfigDict

from ...data.description import Labels
from ...openmmlab.configs import iter_dicts
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ...weights.tiling import Tiling
from ..sizes import scale_pipelines
from .inference import InferenceModel

_TRAINING_KEYS = (
    *("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", "custom_hooks", "load_from"),
    *("val_dataloader", "val_evaluator", "val_cfg"),
)


class ConfigAdapter(ABC):
    """`overrides` are the `--cfg-options` that have been applied to `cfg`."""

    model_class: ClassVar[type[InferenceModel]]
    pads_batches: ClassVar[bool] = False

    def __init__(self, cfg: Config, overrides: dict[str, Any]) -> None:
        self.cfg, self.overrides = cfg, overrides

    @staticmethod
    @abstractmethod
    def matches_model(model_config: ConfigDict) -> bool:
        """Whether a config with this `model` belongs to the task."""

    @classmethod
    @abstractmethod
    def create_test_config(cls, stored: StoredModel) -> Config:
        """Create the config that evaluates `stored`, from its spec alone. See `create_runner_config`."""

    @abstractmethod
    def create_spec(self, labels: Labels) -> ModelSpec:
        """Raises ValueError, with the reason, if no `ModelSpec` can describe the model."""

    @abstractmethod
    def build_inference_model(self, spec: ModelSpec) -> InferenceModel:
        """Build the config's model and test pipeline. No weights are loaded."""

    @property
    def backbone(self) -> ConfigDict:
        return self.cfg.model.get("backbone", {})

    @property
    def test_pipeline(self) -> list[Any]:
        return [dataset for dataset in iter_dicts(self.cfg.test_dataloader) if "pipeline" in dataset][-1]["pipeline"]

    @property
    def overrides_pipeline(self) -> bool:
        return any(".pipeline" in key for key in self.overrides)

    def adapt(
        self, size: int | Tiling | None, labels: Labels | None, with_mask: bool, weights: StoredModel | None
    ) -> None:
        """Apply an input size, classes, and the normalization of `weights`. None leaves that part unchanged.

        `with_mask` is whether the dataset has instance masks. The method is idempotent.
        """
        if size:
            self.set_input_size(size)
        self.adapt_to_backbone()
        if labels:
            self.set_num_classes(len(labels.names), with_mask)
        if weights and weights.spec:
            self.set_normalization(weights.spec)

    def set_input_size(self, size: int | Tiling) -> None:
        side = size.size if isinstance(size, Tiling) else size
        self.model_class.validate_input_size(side)
        scale_pipelines(self.cfg, side)

    @abstractmethod
    def adapt_to_backbone(self) -> None:
        """Set the values that follow from `model.backbone`, so that changing its `model_name` is sufficient."""

    @abstractmethod
    def set_num_classes(self, num_classes: int, with_mask: bool) -> None: ...

    @abstractmethod
    def set_normalization(self, spec: ModelSpec) -> None:
        """Normalize the input as the model of `spec` does."""

    @abstractmethod
    def set_test_preprocessing(self, spec: ModelSpec) -> None:
        """Use the crop and the interpolation with which a stored model was validated."""

    @abstractmethod
    def set_augmentation(self, level: str) -> None:
        """Replace the training pipeline's augmentation, except its flips, with that of --augment `level`."""

    def remove_training(self) -> None:
        """Keep only what evaluation and prediction need. The validation set replaces a missing test set."""
        cfg = self.cfg
        if not cfg.get("test_dataloader"):
            cfg.test_dataloader, cfg.test_evaluator, cfg.test_cfg = cfg.val_dataloader, cfg.val_evaluator, {}
        cfg.update(dict.fromkeys(_TRAINING_KEYS), resume=False)


def create_runner_config(
    model_config: dict[str, Any], pipeline: list[Any], scope: str = "mmengine", **loader_kwargs: Any
) -> Config:
    """Create a config that tests one model. `Task.use_dataset` adds the dataset and the evaluator."""
    sampler = {"type": "DefaultSampler", "shuffle": False}
    config = {
        "default_scope": scope,
        "model": model_config,
        "test_dataloader": {"sampler": sampler, "dataset": {"pipeline": pipeline}, **loader_kwargs},
        "test_cfg": {},
        "env_cfg": {"mp_cfg": {"opencv_num_threads": 0}, "dist_cfg": {"backend": "nccl"}},
        "randomness": {"seed": 0},
        "visualizer": {"type": "Visualizer", "vis_backends": [{"type": "LocalVisBackend"}]},
    }
    return Config(config, format_python_code=False)
