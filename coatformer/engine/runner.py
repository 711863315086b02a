"""mmengine's Runner, with safe checkpoints, strict loading, a quiet console, and several processes on CPUs."""

import copy
import functools
import logging
import multiprocessing
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine import runner
from mmengine.config import Config
from mmengine.dataset import worker_init_fn
from mmengine.device import get_device
from mmengine.dist import broadcast, master_only
from mmengine.hooks import CheckpointHook, EMAHook, Hook
from mmengine.model import MMDistributedDataParallel, is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from ..errors import DivergedError, UsageError, format_list
from ..models.compilation import compile_blocks
from ..openmmlab.datasets import replace_image_loader
from ..runtime.atomic import write_atomically, write_text
from ..weights.checkpoints import StateDict
from ..weights.strict import load_state_dict_strictly
from . import loops, resuming
from .amp import OverflowHook, scales_loss
from .processes import SpawnContext
from .recipes import format_config

logger = logging.getLogger(__name__)

PredictFn = Callable[[Tensor, list[Any]], list[Any]]

SAVED_CONFIG, LOG = "config.py", "train.log"


def list_checkpoints(directory: Path) -> list[Path]:
    """Oldest first. Only complete files have these names, and the directory may have moved since."""
    matches = {path: re.fullmatch(r"(?:epoch|iter)_(\d+)\.pth", path.name) for path in directory.glob("*.pth")}
    return [path for _, path in sorted((int(match[1]), path) for path, match in matches.items() if match)]


@RUNNERS.register_module()
class CoAtFormerRunner(runner.Runner):
    optim_wrapper: Any
    param_schedulers: Any
    resumed: resuming.TrainingCheckpoint | None = None
    validated_iteration: int | None = None
    predict_fn: PredictFn | None = None
    """Replaces the model's own prediction in validation and testing. It takes the preprocessed inputs and samples."""
    _load_initial_weights: Callable[[nn.Module], None] | None = None

    @classmethod
    def from_cfg(cls, cfg: Config) -> "CoAtFormerRunner":
        # The logger, the message hub and the visualizer are singletons by name, and would carry over from another run.
        cfg.experiment_name = f"{Path(cfg.work_dir).name}_{uuid.uuid4().hex[:6]}"
        if cfg.get("visualizer"):
            cfg.visualizer.pop("name", None)
        return super().from_cfg(cfg)

    def prepare_training(
        self,
        meta: dict[str, Any],
        load_initial_weights: Callable[[nn.Module], None],
        resumed: resuming.TrainingCheckpoint | None,
    ) -> None:
        """Build all that training needs, so that an error in the config is raised here.

        Args:
            meta: is added to each checkpoint.
            load_initial_weights: is called with the model, unless the run is `resumed` from a checkpoint.
        """
        self._load_initial_weights, self.resumed = load_initial_weights, resumed
        self.register_hook(RunStateHook(meta))
        self.register_hook(SaveBestCheckHook())
        for hook in self.hooks:
            if isinstance(hook, CheckpointHook):
                hook._save_checkpoint = functools.partial(_save_in_any_locale, hook, hook._save_checkpoint)
        resuming.seed_from_iteration(self)  # for the workers of an iteration-based loop, which start now
        _ = self.train_loop, self.val_loop
        self.optim_wrapper = self.build_optim_wrapper(self.optim_wrapper)
        self.param_schedulers = self.build_param_scheduler(self.param_schedulers or [])
        if scales_loss(self):
            self.register_hook(OverflowHook())
        if get_device() == "cuda":  # mmseg's preprocessor has no argument for this
            self.bare_model.data_preprocessor._non_blocking = True

    def build_val_loop(self, loop: Any) -> Any:
        is_standard = isinstance(loop, dict) and loops.is_standard_loop(loop)
        return super().build_val_loop({**loop, "type": loops.ValLoop} if is_standard else loop)

    def build_test_loop(self, loop: Any) -> Any:
        is_standard = isinstance(loop, dict) and loops.is_standard_loop(loop)
        return super().build_test_loop({**loop, "type": loops.TestLoop} if is_standard else loop)

    def predict_batch(self, batch: Any) -> list[Any]:
        if not self.predict_fn:
            return self.bare_model.test_step(batch)
        batch = self.bare_model.data_preprocessor(batch, False)
        return self.predict_fn(batch["inputs"], batch["data_samples"])

    def load_or_resume(self) -> None:
        self._resume = self.resumed is not None  # which mmengine's EMAHook reads
        if self.resumed:
            self.resume(str(self.resumed.path))
            self.resumed.content.clear()
            resuming.skip_seen_batches(self.train_loop)
            logger.info("Resuming from %s, after iteration %d of %d.", self.resumed.path, self.iter, self.max_iters)
        elif self._load_initial_weights:
            self._load_initial_weights(self.bare_model)

    def validate_last_weights(self) -> None:
        """A run that resumed at its last iteration has not validated yet."""
        if self.val_loop and self.validated_iteration != self.iter:
            self.val_loop.run()

    def get_validated_state_dict(self) -> StateDict:
        return [*self.get_ema_models(), self.bare_model][0].state_dict()

    def get_ema_models(self) -> list[nn.Module]:
        return [hook.ema_model.module for hook in self.hooks if isinstance(hook, EMAHook)]

    @property
    def bare_model(self) -> Any:
        return self.model.module if is_model_wrapper(self.model) else self.model

    def build_logger(self, log_level: int | str = "INFO", log_file: str | None = None, **kwargs: Any) -> Any:
        log = super().build_logger(log_level, str(Path(self.work_dir, LOG)), **kwargs)
        log.handlers = [handler for handler in log.handlers if isinstance(handler, logging.FileHandler)]
        return log

    @master_only
    def dump_config(self) -> None:
        write_text(Path(self.work_dir, SAVED_CONFIG), format_config(self.cfg))

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if not self.distributed:
            return super().wrap_model(model_wrapper_cfg, model)
        if get_device() != "cuda":  # SyncBN needs GPUs, and mmengine's wrapper a device id
            unused = self.cfg.get("find_unused_parameters", False)
            return MMDistributedDataParallel(
                module=revert_sync_batchnorm(model), broadcast_buffers=False, find_unused_parameters=unused
            )
        if self.cfg.get("sync_bn") != "torch":
            return super().wrap_model(model_wrapper_cfg, model)
        # mmengine's own conversion would drop the activation that some timm models keep inside their BatchNorm.
        self.cfg.sync_bn = None
        wrapped = super().wrap_model(model_wrapper_cfg, convert_sync_batchnorm(model))
        self.cfg.sync_bn = "torch"
        return wrapped

    @staticmethod
    def build_dataloader(dataloader: Any, seed: int | None = None, diff_rank_seed: bool = False) -> Any:
        if isinstance(dataloader, dict):
            dataloader = copy.deepcopy(dataloader)
            dataset = dataloader["dataset"]
            while "dataset" in dataset:
                dataset = dataset["dataset"]
            if "pipeline" in dataset:
                dataset["pipeline"] = replace_image_loader(dataset["pipeline"])
        loader = runner.Runner.build_dataloader(dataloader, seed, diff_rank_seed)
        if getattr(loader.worker_init_fn, "func", None) is worker_init_fn:
            loader.worker_init_fn = None  # mmengine's gives new workers the same seeds in every epoch; PyTorch's do not
        if loader.num_workers and multiprocessing.get_start_method() != "fork":
            loader.multiprocessing_context = SpawnContext()
        return loader

    def _maybe_compile(self, target: str) -> None:
        """Compile only the backbone: the detection heads have data-dependent control flow."""
        if options := self.cfg.get("compile"):
            if any(isinstance(layer, nn.SyncBatchNorm) for layer in self.bare_model.backbone.modules()):
                logger.info(
                    "SyncBN breaks the compiled graph at every BatchNorm, so --compile gains little. With pretrained "
                    "weights, --cfg-options model.backbone.norm_eval=True avoids that."
                )
            compile_blocks(self.bare_model.backbone, **(options if isinstance(options, dict) else {}))

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        for name, tensor in self.bare_model.state_dict().items():
            if not tensor.isfinite().all():
                raise DivergedError(f"{name} is no longer finite")
        with write_atomically(Path(out_dir, filename)) as temporary_path:
            super().save_checkpoint(out_dir, temporary_path.name, *args, **kwargs)
        # After going back to an earlier checkpoint, or on with larger batches, the highest number is not the newest.
        if Path(out_dir, filename) in (saved := list_checkpoints(Path(out_dir))):
            for path in saved[saved.index(Path(out_dir, filename)) + 1 :]:
                path.replace(path.with_name(f"superseded_{path.name}"))

    def load_checkpoint(self, filename: str, *_args: Any, **_kwargs: Any) -> dict[str, Any]:
        """Every tensor must match. Only `resume` calls this, with the path of `self.resumed`."""
        assert self.resumed
        checkpoint = self.resumed.content
        checkpoint["meta"].pop("config", None)  # which mmengine would run as Python
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_state_dict_strictly(self.bare_model, checkpoint["state_dict"], filename)
        resuming.adapt_checkpoint(checkpoint, self)
        resuming.restore_gradients(checkpoint, self)
        return checkpoint


def _save_in_any_locale(hook: CheckpointHook, save: Callable[[Any], None], runner: Any) -> None:
    """mmengine ends by writing the path to `last_checkpoint`, which we do not read, in the locale's encoding."""
    try:
        save(runner)
    except UnicodeEncodeError as error:
        if error.object != hook.last_ckpt or not Path(hook.last_ckpt).is_file():
            raise


class SaveBestCheckHook(Hook):
    """Raises UsageError where mmengine's CheckpointHook, which runs later, would raise KeyError."""

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        hooks = [hook for hook in runner.hooks if isinstance(hook, CheckpointHook) and hook.save_best]
        for name in (name for hook in hooks for name in hook.key_indicators):
            if metrics and name not in (*metrics, "auto"):
                raise UsageError(
                    f"default_hooks.checkpoint.save_best is {name}, but validation reports {format_list(metrics, 8)}. "
                    "Name one of those, and pass --resume."
                )


class RunStateHook(Hook):
    """Saves the state that a run needs in order to resume exactly."""

    priority = "LOWEST"  # after mmengine's hooks have filled the checkpoint, and swapped in the averaged weights

    def __init__(self, meta: dict[str, Any]) -> None:
        self.meta = meta

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"].update(self.meta, **resuming.get_schedule_meta(runner))
        checkpoint[resuming.GRADIENTS_KEY] = resuming.get_pending_gradients(runner.bare_model)
        # mmengine's and NumPy's objects, which plain torch.load refuses.
        checkpoint["message_hub"]["log_scalars"] = {}
        checkpoint["message_hub"]["runtime_info"].pop("eta", None)

    def before_train_epoch(self, runner: Any) -> None:
        resuming.seed_from_iteration(runner)

    def before_val_epoch(self, runner: Any) -> None:
        for buffer in runner.bare_model.buffers():  # every process scores the statistics that the first one saves
            broadcast(buffer)

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        runner.validated_iteration = runner.iter
