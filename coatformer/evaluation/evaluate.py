"""`evaluate`: the metrics of a stored model, on a dataset directory or on a config's test set."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from PIL import Image

from ..data.description import DataSet
from ..data.images import read_image
from ..data.loading import read_evaluation_set
from ..engine.devices import use_device
from ..engine.metrics import EvaluationResult, find_detailed_metric, get_loop_result
from ..engine.overrides import apply_data_overrides
from ..engine.processes import init_distributed, run_on_main_process
from ..engine.progress import ProgressHook
from ..engine.runner import CoAtFormerRunner
from ..errors import UsageError
from ..inference.output_directory import OutputDirectory
from ..inference.predict import PredictionWriter, show_predictions
from ..openmmlab.configs import translate_config_errors
from ..runtime.atomic import name_write_errors, write_json
from ..tasks.base.data import DatasetOptions
from ..tasks.loaders import compute_dataloader_overrides
from ..tasks.loading import Task, load_stored_task, load_task
from ..tasks.prediction import Prediction
from ..tasks.registry import get_adapter_class
from ..tasks.whole_network import fold_backbone
from ..weights.spec import ModelSpec
from ..weights.store import StoredModel, open_model
from .label_report import LabelReport
from .report import PER_IMAGE, REPORT

logger = logging.getLogger(__name__)

METRICS, PER_CLASS = "metrics.json", "per_class.json"


def evaluate(
    model: str | Path,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    size: int | None = None,
    device: str | None = None,
    ignore_index: int | None = None,
    label_source: str | None = None,
    unlabeled_images: str | None = None,
    work_dir: str | Path | None = None,
    predictions_file: str | None = None,
    show_dir: str | Path | None = None,
    show_seconds: float | None = None,
    tta: bool = False,
    launcher: str | None = None,
    cfg_options: dict[str, Any] | None = None,
) -> EvaluationResult:
    """Evaluate `model` on the directory `data`, as `coatformer test` and `tools/test.py` do.

    Args:
        split: "train", "val" or "test". By default it is "val", if there is such a split.
        out: a directory for `report.html` and `per_image.csv`, which rank the images by their probable label errors.
        config: builds the model, instead of the model's own spec. Without `data`, its test set is evaluated.
        work_dir: gets a new subdirectory with `metrics.json`, `per_class.json` and mmengine's log.
        predictions_file: a pickle file for the raw predictions.
        show_dir: for the predictions and their visualizations, as `predict` writes them.
        show_seconds: how long to show each visualization in a window.
        tta: average over each image and its mirror image, or over the config's `tta_pipeline`.
    """
    stored, dataset_options = (
        open_model(model, allow_onnx=True),
        DatasetOptions(ignore_index, label_source, unlabeled_images),
    )
    if data is None and (config is None or split or out):
        raise UsageError("evaluation needs a data directory or, without `split` and `out`, a config with a test set")
    dataset_options.validate(data)
    if split not in (None, "train", "val", "test"):
        raise UsageError(f"--split must be train, val or test, not {split}")
    if ignore_index is not None and stored.spec and stored.spec.labels.ignore != ignore_index:
        raise UsageError(f"--ignore-index must be the one that the model was trained with: {stored.spec.labels.ignore}")
    if stored.onnx_path and (config or tta):
        raise UsageError(f"{model} is an exported file, which runs as it is, without a config or --tta")
    task = load_test_task(stored, config, cfg_options, own_data=data is not None)
    with use_device(device), contextlib.ExitStack() as stack:
        init_distributed(task.cfg, launcher)
        dataset = output_directory = None
        if data is not None:
            dataset = run_on_main_process(lambda: read_test_dataset(task, stored, data, dataset_options, split))
            logger.info("\n".join(dataset.notes))
            output_directory = run_on_main_process(lambda: reserve_outputs(stack, out, dataset))
        log_directory = stack.enter_context(_create_log_directory(work_dir))
        runner, result = run_test(task, stored, dataset, log_directory, size, tta, predictions_file)
        if not is_main_process():
            return result
        if work_dir and result.metrics:
            write_json(log_directory / METRICS, {k: float(v) for k, v in result.metrics.items() if isinstance(v, Real)})
            write_json(log_directory / PER_CLASS, result.per_class)
            logger.info("Wrote %s.", log_directory / METRICS)
        if not (output_directory or show_dir or show_seconds is not None):
            return result
        labels = dataset.labels if dataset else task.data.get_labels(runner.test_dataloader.dataset)
        predictor = _RunnerPredictor(runner, task, stored.spec or task.config.create_spec(labels))
        if dataset and output_directory and (metric := find_detailed_metric(runner.test_loop)):
            report = LabelReport(dataset, metric.records)
            page = report.render_html(f"{Path(model).name} on {dataset.root.name}", result, predictor.draw_prediction)
            write_outputs(output_directory, page, report.encode_table())
        predictor.visualize_predictions(show_dir, show_seconds)
        return result


def load_test_task(
    stored: StoredModel, config: str | Path | None, cfg_options: dict[str, Any] | None = None, own_data: bool = True
) -> Task:
    stored.require_head()
    task = load_task(config, cfg_options, own_data) if config else load_stored_task(stored)
    task.config.remove_training()
    return task


def read_test_dataset(
    task: Task, stored: StoredModel, root: str | Path, options: DatasetOptions, split: str | None
) -> DataSet:
    """Read the samples on which `stored` is evaluated, as `val`."""
    if stored.spec or split:
        spec = stored.require_spec()
        dataset = read_evaluation_set(
            root,
            task.data.label_type,
            spec.labels,
            spec.split,
            spec.pixels,
            label_source=options.label_source,
            unlabeled_images=options.unlabeled_images,
            split_name=split,
        )
    else:
        dataset = task.data.read_dataset(root, options)
    dataset.refuse_problems()
    return dataset


def run_test(
    task: Task,
    stored: StoredModel,
    dataset: DataSet | None,
    work_dir: Path,
    size: int | None = None,
    tta: bool = False,
    predictions_file: str | None = None,
) -> tuple[CoAtFormerRunner, EvaluationResult]:
    """Evaluate `stored` on `dataset.val`, or else on the config's test set."""
    with translate_config_errors():
        _configure_test(task, stored, dataset, size, work_dir, predictions_file)
        runner = _build_runner(task, stored, tta)
    result = get_loop_result(runner.test_loop, runner.test())
    result.notes = dataset.notes if dataset else []
    return runner, result


def reserve_outputs(stack: contextlib.ExitStack, out: str | Path | None, dataset: DataSet) -> OutputDirectory | None:
    """Lock `out` for `write_outputs` until `stack` closes. A conflict is raised here, before any prediction."""
    if out is None:
        return None
    directory = OutputDirectory([sample.path for sample in dataset.val], out)
    stack.enter_context(directory.reserve_outputs([REPORT, PER_IMAGE]))
    return directory


def write_outputs(directory: OutputDirectory, page: str, table: bytes) -> None:
    for name, content in ((REPORT, page.encode(errors="backslashreplace")), (PER_IMAGE, table)):
        with name_write_errors(directory.path / name), directory.write_file(name) as temporary_path:
            temporary_path.write_bytes(content)


def _configure_test(
    task: Task,
    stored: StoredModel,
    dataset: DataSet | None,
    size: int | None,
    work_dir: Path,
    predictions_file: str | None,
) -> None:
    cfg, spec = task.cfg, stored.spec
    if dataset:
        task.config.adapt(
            size or (spec.tiling or spec.size if spec else None), dataset.labels, stored.has_masks, stored
        )
        if spec and not task.config.overrides_pipeline:
            task.config.set_test_preprocessing(spec)
        task.use_dataset(dataset, work_dir)
        apply_data_overrides(cfg, task.overrides)
        task.data.write_annotations(dataset, work_dir)
    else:
        task.config.adapt(size, None, stored.has_masks, stored)
        task.data.validate_dataset_paths("test")
        task.evaluation.replace_library_metric("test")
    cfg.merge_from_dict({"work_dir": str(work_dir), **compute_dataloader_overrides(task.config)})
    if predictions_file:
        metrics = cfg.test_evaluator if isinstance(cfg.test_evaluator, list) else [cfg.test_evaluator]
        cfg.test_evaluator = [*metrics, {"type": task.evaluation.dump_metric_type, "out_file_path": predictions_file}]


def _build_runner(task: Task, stored: StoredModel, tta: bool) -> CoAtFormerRunner:
    tta_overrides = task.evaluation.create_tta_overrides() if tta else {}
    runner = CoAtFormerRunner.from_cfg(Config(task.cfg.to_dict() | tta_overrides, format_python_code=False))
    if metric := find_detailed_metric(runner.test_loop):  # builds the loop, so that a config error is raised here
        metric.spec = stored.spec
    runner.register_hook(ProgressHook())
    model = runner.bare_model.module if tta else runner.bare_model
    if not stored.onnx_path:
        task.evaluation.load_weights(model, stored)
        fold_backbone(getattr(model, "backbone", None))
    if not tta:
        thresholds = stored.spec.thresholds if stored.spec else None
        runner.predict_fn = task.evaluation.create_predict_fn(model, "test", thresholds)
    return runner


class _RunnerPredictor:
    """Predicts single images of the test set, with the model and the pipeline that were evaluated."""

    def __init__(self, runner: CoAtFormerRunner, task: Task, spec: ModelSpec) -> None:
        self.runner, self.model_class, self.spec = runner, task.config.model_class, spec
        dataset = runner.test_dataloader.dataset
        self.path_to_index = {Path(dataset.get_data_info(i)["img_path"]): i for i in range(len(dataset))}

    @torch.no_grad()
    def predict_batch(self, _images: object, paths: Sequence[Path]) -> list[Prediction]:
        loader = self.runner.test_dataloader
        batch = loader.collate_fn([loader.dataset[self.path_to_index[path]] for path in paths])
        return [self.model_class.convert_output(output, self.spec) for output in self.runner.predict_batch(batch)]

    def draw_prediction(self, path: Path) -> Image.Image:
        outputs, image = get_adapter_class(self.spec.task, "outputs")(self.spec), read_image(path, self.spec.pixels)
        return outputs.draw_prediction(image, self.predict_batch([image], [path])[0])

    def visualize_predictions(self, output_directory: str | Path | None, seconds: float | None) -> None:
        paths = sorted(self.path_to_index)
        if output_directory:
            directory, batch_size = OutputDirectory(paths, output_directory), self.model_class.max_batch_size
            PredictionWriter(directory, self.spec, self.predict_batch, batch_size).write_predictions()
        if seconds is not None:
            show_predictions(paths, self.spec, self.predict_batch, seconds)


@contextlib.contextmanager
def _create_log_directory(work_dir: str | Path | None) -> Iterator[Path]:
    """Yield a new subdirectory of `work_dir`, whose own files must stay unchanged, or else a temporary directory."""
    if work_dir:
        Path(work_dir).mkdir(parents=True, exist_ok=True)
        yield Path(tempfile.mkdtemp(prefix=time.strftime("test_%Y%m%d_%H%M%S_"), dir=work_dir)).resolve()
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            yield Path(directory)
