"""A classifier's datasets."""

from pathlib import Path
from typing import Any

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS

from ...data.description import DataSet, Sample
from ...data.formats.class_directories import collect_class_samples
from ...data.listing import list_files
from ...errors import UsageError, format_list
from ..base.data import DataAdapter, DatasetAnalysis, listing_cache


class ClassificationData(DataAdapter):
    label_type = "classification"
    oversampling_power = 0.75

    def apply_analysis(self, analysis: DatasetAnalysis) -> None:
        """The object may be anywhere in a user's image, so the input covers the whole image."""
        for step in self.config.transforms:
            if step.get("is_training"):
                step.update(squash=True, scale=step.get("scale", (0.35, 1.0)))
            elif not self.config.overrides_pipeline and not self.cfg.get("resolved"):
                step.update(crop_mode="squash", crop_pct=1.0)

    def create_annotation(self, sample: Sample, dataset: DataSet, class_indices: dict[str, int]) -> dict[str, Any]:
        return {"label": class_indices[sample.classes[0]]}


@DATASETS.register_module()
class ClassFolders(BaseDataset):
    """`data_root/<split>/<class>/<image>`, which is ImageNet's layout, with the classes of `data_root/train`."""

    def __init__(self, data_root: str, split: str, pipeline: list[Any]) -> None:
        self.split = split
        super().__init__(data_root=data_root, pipeline=pipeline)

    def load_data_list(self) -> list[dict[str, Any]]:
        cache = listing_cache.get({})
        if not (dataset := cache.get(self.data_root)):
            dataset = cache[self.data_root] = DataSet(Path(self.data_root), "classification")
            collect_class_samples(dataset, list_files(dataset.root))
        class_indices = {name: i for i, name in enumerate(dataset.labels.names)}
        samples = dataset.train if self.split == "train" else dataset.val
        if not samples:
            raise UsageError(f"{dataset.root} has no '{self.split}' split. Pass it as --data to have one made.")
        if unknown := {sample.classes[0] for sample in samples} - set(class_indices):
            raise UsageError(
                f"in {dataset.root}, these classes have no training images: {format_list(sorted(unknown))}"
            )
        self._metainfo["classes"] = dataset.labels.names
        return [{"img_path": str(sample.path), "label": class_indices[sample.classes[0]]} for sample in samples]


ADAPTER = ClassificationData
