"""The data job: reading a user's dataset, analyzing it, and passing it to the config's dataloaders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ...data import description
from ...data.description import DataSet, Labels, Pixels, Sample
from ...data.loading import read_data_set
from ...engine.recipes import DATALOADER_KEYS
from ...errors import UsageError
from ...openmmlab.configs import iter_dicts
from ...runtime.atomic import write_json
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ...weights.tiling import Tiling
from ..crops import oversample_rare_classes, write_crops

listing_cache: ContextVar[dict[str, Any]] = ContextVar("listing_cache")
"""The directory listings of a run's datasets, while it starts. Listing ImageNet takes half a minute."""


@dataclass(frozen=True)
class DatasetOptions:
    """The options that say how to read the directory of `--data`."""

    ignore_index: int | None = None
    label_source: str | None = None
    unlabeled_images: str | None = None

    def validate(self, data_root: Path | str | None) -> None:
        for name, value in asdict(self).items():
            if value is not None and data_root is None:
                raise UsageError(f"--{name.replace('_', '-')} describes the dataset of --data, which is not given")


@dataclass
class DatasetAnalysis:
    """The settings that a run derives from its dataset."""

    tiling: Tiling | None = None
    is_heavily_downscaled: bool = False
    max_objects: int = 0
    """The largest number of objects in one input of the network."""
    notes: list[str] = field(default_factory=list)


class DataAdapter(ABC):
    label_type: ClassVar[description.Task]
    """The kind of labels that the dataset must have."""
    oversampling_power: ClassVar[float] = 0.5
    """0 does not repeat rare classes, and 1 repeats them until they are as frequent as any."""

    def __init__(self, config: Any) -> None:
        """`config` is the same task's `ConfigAdapter`."""
        self.config, self.cfg = config, config.cfg

    def read_dataset(
        self,
        root: Path | str,
        options: DatasetOptions,
        resumed_spec: ModelSpec | None = None,
        ancestors: Sequence[StoredModel] = (),
    ) -> DataSet:
        """`ancestors` are the models that a new run learns from."""
        stored = (resumed_spec.pixels, resumed_spec.split, resumed_spec.labels) if resumed_spec else ()
        return read_data_set(
            root,
            self.label_type,
            options.ignore_index,
            *stored,
            label_source=options.label_source,
            unlabeled_images=options.unlabeled_images,
            ancestors=[model.spec.split for model in ancestors if model.spec and model.spec.split],
        )

    def analyze_dataset(self, dataset: DataSet, size: int | Tiling | None, crop_directory: Path) -> DatasetAnalysis:
        """Choose the network's input, and replace `dataset.train` with the samples of one epoch. Nothing is written."""
        analysis, sample_count = DatasetAnalysis(), len(dataset.train)
        dataset.train = oversample_rare_classes(dataset.train, self.oversampling_power)
        if len(dataset.train) > sample_count:
            analysis.notes.append(f"Images of rare classes are repeated, so an epoch has {len(dataset.train)}.")
        return analysis

    def apply_analysis(self, analysis: DatasetAnalysis) -> None:  # noqa: B027
        """Apply `analysis` and the `--data` defaults to the config. `ConfigAdapter.adapt` sets the tiling."""

    def set_datasets(self, dataset: DataSet, annotation_directory: Path) -> None:
        """Make each dataloader read the files of `write_annotations`."""
        for key, split in zip(DATALOADER_KEYS, ("train", "val", "val"), strict=True):
            if not self.cfg.get(key):
                continue
            *wrappers, source = [config for config in iter_dicts(self.cfg[key].dataset) if "pipeline" in config]
            dataset_config = {
                "type": "ListedImages",
                "ann_file": str(annotation_directory / f"{split}.json"),
                "test_mode": split == "val",
                **self.create_dataset_kwargs(dataset, source["pipeline"]),
            }
            wrapper = next((config for config in wrappers if "dataset" in config), None)  # such as YOLOX's mosaics
            self.cfg[key].dataset = {**wrapper, "dataset": dataset_config} if wrapper else dataset_config
        self.cfg.pop("tta_pipeline", None)  # it loads the masks of the recipe's dataset

    def create_dataset_kwargs(self, dataset: DataSet, pipeline: list[Any]) -> dict[str, Any]:
        return {"data_prefix": {"img_path": str(dataset.root)}, "pipeline": pipeline}

    def write_annotations(self, dataset: DataSet, annotation_directory: Path) -> None:
        """The class names are stored here and not in the config, which is code."""
        class_indices = {name: i for i, name in enumerate(dataset.labels.names)}
        write_crops(dataset)
        pixels = {} if dataset.pixels == Pixels() else {"pixels": asdict(dataset.pixels)}
        for split, samples in (("train", dataset.train), ("val", dataset.val)):
            annotations = [
                {"img_path": dataset.get_relative_name(sample.path), "img_id": image_id, **pixels}
                | self.create_annotation(sample, dataset, class_indices)
                for image_id, sample in enumerate(samples, 1)
            ]
            content = {"metainfo": self.create_metainfo(dataset), "data_list": annotations}
            write_json(annotation_directory / f"{split}.json", content, indent=None)

    def create_metainfo(self, dataset: DataSet) -> dict[str, Any]:
        return {"classes": dataset.labels.names}

    @abstractmethod
    def create_annotation(self, sample: Sample, dataset: DataSet, class_indices: dict[str, int]) -> dict[str, Any]:
        """Return a sample's labels, as the pipeline reads them."""

    def get_labels(self, built_dataset: Any) -> Labels:
        """Return the classes of an mmengine dataset that the config itself names."""
        return Labels(list(built_dataset.metainfo.get("classes", ())))

    def validate_dataset_paths(self, split: str) -> None:
        """Check that the files of a dataset that the config itself names exist."""
        for config in iter_dicts(self.cfg.get(f"{split}_dataloader")):
            if "pipeline" not in config:
                continue
            root = Path(config.get("data_root") or "")
            for name in ("", config.get("ann_file") or "", *(config.get("data_prefix") or {}).values()):
                if not (root / name).exists():
                    raise UsageError(
                        f"the recipe reads its data from {root / name}, which does not exist. Put it there, or name "
                        "your own dataset with --data DIR."
                    )
