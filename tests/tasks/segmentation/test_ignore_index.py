"""An `ignore_index` of 0 is a value, and differs from None."""

from pathlib import Path

import data_sets
import pytest

from coatformer import api
from coatformer.ablation import study as ablation
from coatformer.tasks.loading import load_task


def test_zero_ignore_index_is_not_treated_as_unset():
    for evaluator, is_kept in (
        (dict(type="IoUMetric", ignore_index=0), True),
        (dict(type="IoUMetric", prefix=None), False),
    ):
        task = load_task("upernet_coatformer_n")
        task.cfg.val_dataloader, task.cfg.val_evaluator = None, evaluator
        task.evaluation.replace_library_metric("val")
        assert task.cfg.val_evaluator == (evaluator if is_kept else dict(type="MaskScores"))
    ablation._save_study_settings(Path("study"), {"ignore_index": 0})
    data_sets.save_json("study/baseline/seed_0/metrics.json", {})
    with pytest.raises(api.UsageError, match="another ignore_index"):
        ablation._save_study_settings(Path("study"), {"ignore_index": None})
