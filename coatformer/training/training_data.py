"""A run's dataset: from `--data`, from the config, or from the annotation files of an earlier release's run."""

import hashlib
import json
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from mmengine.registry import DATASETS, DefaultScope

from ..data.description import DataSet, Labels, Sample
from ..data.inspection import inspect_images
from ..data.split import VERSION, compute_fingerprint
from ..data.summary import format_summary_line
from ..errors import UsageError
from ..tasks.base.data import DatasetAnalysis
from ..tasks.dataset_record import DatasetRecord, read_dataset_record
from ..tasks.loading import Task
from ..tasks.sizes import get_input_size
from ..weights.network import get_network_kwargs
from ..weights.spec import ModelSpec
from ..weights.store import StoredModel
from ..weights.tiling import Tiling
from .inheritance import describe_class_changes, is_continuation, merge_labels, relabel_dataset
from .initial_weights import InitialWeights
from .options import TrainingOptions
from .run_directory import DATASET_RECORD

IS_ANALYZED_KEY = "fitted"  # stores `DatasetRecord.is_analyzed` in a checkpoint's `meta`
FILE_LABELS_KEY = "file_labels"  # and `TrainingData.file_labels`


@dataclass(frozen=True)
class TrainingData:
    record: DatasetRecord
    epoch_size: int
    """The number of samples, after cropping and oversampling."""
    dataset: DataSet | None = None
    analysis: DatasetAnalysis | None = None
    is_stored: bool = False
    """Whether the samples are only in the run's annotation files, which must then be kept."""
    file_labels: Labels | None = None
    """In a run that continues another model, the classes as the dataset's files order and number them."""
    size: int | Tiling | None = None
    """--size, or else the input size of the model that the run continues."""

    def remove_samples(self) -> "TrainingData":
        """The other processes read the samples from the annotation files."""
        return replace(self, dataset=self.dataset and replace(self.dataset, train=[], val=[]))


def read_user_data(
    task: Task,
    flags: TrainingOptions,
    resumed: StoredModel | None,
    initial_weights: InitialWeights,
    annotation_directory: Path,
) -> TrainingData:
    assert flags.data is not None
    if get_network_kwargs(task.config.backbone).get("in_chans", 3) != 3:
        raise UsageError("--data reads every image as RGB, grey ones too, so leave model.backbone.in_chans at 3")
    spec, ancestors = resumed.spec if resumed else None, [initial_weights.model] if initial_weights.model else []
    stored = _read_stored_data(task, Path(flags.data), spec, annotation_directory) if spec else None
    file_labels = get_file_labels(resumed)
    try:
        file_spec = replace(spec, labels=file_labels) if spec and file_labels else spec
        dataset = task.data.read_dataset(flags.data, flags.dataset_options, file_spec, ancestors)
        dataset.refuse_problems()
    except UsageError:
        if not stored:
            raise
        return stored
    get_identity = attrgetter("split", "labels", "has_outlines")
    if stored and get_identity(dataset) != get_identity(stored.dataset):
        return stored
    dataset.notes.insert(0, format_summary_line(dataset))
    image_count, analysis = len(dataset.train), None
    size: int | Tiling | None = flags.size
    predecessor = ancestors[0].spec if ancestors else spec
    if predecessor and (file_labels or (ancestors and is_continuation(predecessor, dataset))):
        file_labels = dataset.labels
        _inherit_classes(dataset, predecessor.labels)
        if not size and (flags.weights or resumed):  # a config that names its weights also states its size
            size = _inherit_size(task, dataset, predecessor)
    if not (resumed and resumed.spec) or resumed.meta[IS_ANALYZED_KEY]:
        analysis = task.data.analyze_dataset(dataset, size, annotation_directory / "crops")
    record = DatasetRecord(
        labels=dataset.labels,
        split=dataset.split,
        pixels=dataset.pixels,
        image_count=image_count,
        validation_digest=_hash_validation_labels(dataset),
        has_crops=bool(analysis and (analysis.tiling or analysis.is_heavily_downscaled)),
        is_analyzed=analysis is not None,
    )
    return TrainingData(record, len(dataset.train), dataset, analysis, file_labels=file_labels, size=size)


def get_file_labels(resumed: StoredModel | None) -> Labels | None:
    content = resumed.meta.get(FILE_LABELS_KEY) if resumed else None
    return Labels(**content) if content else None


def _inherit_classes(dataset: DataSet, inherited: Labels) -> None:
    labels = merge_labels(dataset.labels, inherited)
    dataset.notes += describe_class_changes(dataset.labels, labels, inherited)
    relabel_dataset(dataset, labels)


def _inherit_size(task: Task, dataset: DataSet, predecessor: ModelSpec) -> int | Tiling | None:
    """Return None to keep the size of a saved config, or of a pipeline that --cfg-options changes."""
    if task.cfg.get("resolved") or task.config.overrides_pipeline or not get_input_size(task.cfg):
        return None
    if predecessor.size and predecessor.size != get_input_size(task.cfg):
        dataset.notes.append(f"The input size stays {predecessor.size}, as in the initial weights. --size changes it.")
    return predecessor.tiling or predecessor.size


def inspect_config_data(task: Task, flags: TrainingOptions) -> TrainingData:
    for split in ("train", "val"):
        task.data.validate_dataset_paths(split)
        task.evaluation.replace_library_metric(split)
    with DefaultScope.overwrite_default_scope(task.cfg.get("default_scope")):
        built_dataset = DATASETS.build(task.cfg.train_dataloader.dataset)
    record = read_dataset_record(task.cfg) or DatasetRecord(task.data.get_labels(built_dataset))
    if flags.size and record.has_crops:
        raise UsageError(
            "this config trains on crops that were cut for its size. Pass --data with --size, to cut others."
        )
    return TrainingData(record, len(built_dataset))


def _hash_validation_labels(dataset: DataSet) -> str:
    digest = hashlib.sha256()
    for sample in dataset.val:
        digest.update(json.dumps([sample.digest, sample.classes, sample.objects], sort_keys=True, default=str).encode())
        digest.update(sample.mask.read_bytes() if sample.mask else b"")
    return digest.hexdigest()


def _read_stored_data(task: Task, root: Path, spec: ModelSpec, annotation_directory: Path) -> TrainingData | None:
    """Return the samples of a run whose release had other readers, if `root` still has its images."""
    paths = [annotation_directory / name for name in (DATASET_RECORD, "train.json", "val.json")]
    if not spec.split or spec.split.get("version", 1) >= VERSION or not all(path.is_file() for path in paths):
        return None
    record_json, *listings = (json.loads(path.read_bytes()) for path in paths)
    record, (train, val) = DatasetRecord.from_json(record_json), (listing["data_list"] for listing in listings)
    dataset = DataSet(root.resolve(), task.data.label_type, record.labels, pixels=record.pixels, has_given_pixels=True)
    if record.split != spec.split or not all((dataset.root / item["img_path"]).is_file() for item in train + val):
        return None
    dataset.val = [Sample(dataset.root / item["img_path"]) for item in val]
    inspect_images(dataset)
    if compute_fingerprint(dataset.val) != spec.split["held_out"]:
        return None
    dataset.split = record.split
    dataset.has_outlines = any(instance["mask"] for item in train for instance in item.get("instances", ()))
    dataset.notes = [
        f"This release reads {root} differently, or it has changed. The run continues with the images, labels and "
        f"splits that it began with, which are listed in {annotation_directory}."
    ]
    max_objects = max(len(item.get("instances", ())) for item in train + ([] if spec.tiling else val))
    analysis = DatasetAnalysis(spec.tiling, spec.preprocessing.get("interpolation") == "area", max_objects)
    return TrainingData(record, len(train), dataset, analysis if record.is_analyzed else None, is_stored=True)
