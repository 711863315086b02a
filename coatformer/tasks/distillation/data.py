"""A distillation's datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS

from ...data.description import DataSet, Labels, Sample
from ...data.listing import filter_images, list_files
from ...errors import UsageError, format_list
from ...weights.spec import ModelSpec
from ...weights.store import StoredModel
from ..base.data import DataAdapter, DatasetOptions


class DistillationData(DataAdapter):
    label_type = "distillation"
    oversampling_power = 0

    def read_dataset(
        self,
        root: Path | str,
        options: DatasetOptions,
        resumed_spec: ModelSpec | None = None,
        ancestors: Sequence[StoredModel] = (),
    ) -> DataSet:
        """An image whose directory has the name of one of the teachers' classes has that label."""
        labels = self.get_labels(None)
        dataset = super().read_dataset(root, options, resumed_spec, [*ancestors, *self.config.teachers])
        dataset.labels, class_names = labels, set(labels.names)
        labeled = [sample for sample in dataset.train + dataset.val if sample.path.parent.name in class_names]
        for sample in labeled:
            sample.classes = [sample.path.parent.name]
        addresses = [teacher.uri for teacher in self.config.teachers]
        subject = "teacher is" if len(addresses) == 1 else "teachers are"
        dataset.notes.append(
            f"The {subject} {format_list(addresses)}. `similarity` is the features' cosine, in percent."
        )
        if class_names:
            dataset.notes.append(
                f"The classes are the teacher's. {len(labeled)} photos have labels, from their directory names."
            )
        return dataset

    def create_annotation(self, sample: Sample, dataset: DataSet, class_indices: dict[str, int]) -> dict[str, Any]:
        return {"label": class_indices[sample.classes[0]] if sample.classes else -1}

    def get_labels(self, built_dataset: Any) -> Labels:
        """Return the classes of the first teacher that has any, or none if the student learns only features."""
        candidates = [teacher.require_spec().labels for teacher in self.config.teachers]
        labels = next((labels for labels in candidates if labels.names), Labels([]))
        return labels if self.cfg.model.get("logit_weight") else Labels([])


@DATASETS.register_module()
class Photos(BaseDataset):
    """Every `step`th image below `data_root`, without labels."""

    def __init__(self, data_root: str, pipeline: list[Any], step: int = 1) -> None:
        self.step = step
        super().__init__(data_root=data_root, metainfo={"classes": []}, pipeline=pipeline)

    def load_data_list(self) -> list[dict[str, Any]]:
        if not (paths := filter_images(list_files(Path(self.data_root)))):
            raise UsageError(f"there are no images in {self.data_root}")
        return [{"img_path": str(path)} for path in paths[:: self.step]]


ADAPTER = DistillationData
