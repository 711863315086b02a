"""Evaluating an MMDetection or MMSegmentation model."""

from typing import Any, ClassVar

from ...engine.loops import is_standard_loop
from ...errors import UsageError
from ...openmmlab.configs import iter_dicts
from ...weights.store import StoredModel
from ...weights.strict import load_state_dict_strictly
from ..base.evaluation import EvaluationAdapter
from .inference import PredictFn


class OpenMMLabEvaluation(EvaluationAdapter):
    tta_model: ClassVar[dict[str, Any]]
    """The config of the model that merges the predictions for an image and its mirror image."""

    def create_tta_overrides(self) -> dict[str, Any]:
        if self.config.tiling:
            raise UsageError("--tta is not for a model that predicts in tiles")
        cfg = self.cfg.to_dict()
        loader = cfg["test_dataloader"]
        *steps, pack = loader["dataset"]["pipeline"]
        pack.pop("meta_keys", None)  # the default keys include the flip
        flips = [{"type": "RandomFlip", "prob": prob} for prob in (0.0, 1.0)]  # mmseg evaluates with the first's mask
        flip_pipeline = [*steps, {"type": "TestTimeAug", "transforms": [flips, [pack]]}]
        loader["dataset"]["pipeline"] = cfg.get("tta_pipeline", flip_pipeline)
        return {"test_dataloader": loader, "model": {**cfg.get("tta_model", self.tta_model), "module": cfg["model"]}}

    def load_weights(self, model: Any, stored: StoredModel) -> None:
        load_state_dict_strictly(model, stored.state_dict, stored.source)

    def create_predict_fn(self, model: Any, split: str, thresholds: list[float] | None = None) -> PredictFn | None:
        """Other libraries' metrics, loops and visualization hooks need full-resolution outputs."""
        evaluator, hooks = self.cfg.get(f"{split}_evaluator"), iter_dicts(self.cfg.get("default_hooks"))
        has_custom_loop = not is_standard_loop(self.cfg.get(f"{split}_cfg"))
        if has_custom_loop and self.config.tiling:
            raise UsageError(f"a custom {split}_cfg.type cannot predict in tiles. Remove it, or pass --size.")
        has_own_metric = isinstance(evaluator, dict) and evaluator["type"] == self.metric_class.__name__
        full_outputs = not has_own_metric or has_custom_loop or any(hook.get("draw") for hook in hooks)
        return self.config.model_class.create_predict_fn(model, self.config.tiling, thresholds, full_outputs)
