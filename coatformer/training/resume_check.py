"""Finds the checkpoint to resume from, and checks that it belongs to the planned run."""

import json
from dataclasses import replace
from pathlib import Path

from ..engine.resuming import TrainingCheckpoint
from ..engine.runner import list_checkpoints
from ..errors import UsageError, format_list
from .plan import TrainingPlan
from .run_directory import validate_work_dir

# How an error message names each key of a model's config.json. All other keys describe the classes.
_SPEC_KEY_NAMES = {
    **dict.fromkeys(["kind", "architecture", "model_args", "heads"], "network"),
    **dict.fromkeys(["pretrained_cfg", "preprocessing", "pixels"], "size or normalization"),
    "split": "images",
    "origin": "teacher",
}


def find_checkpoint(work_dir: Path, resume: bool | Path | str) -> Path | None:
    """Return the checkpoint that `resume` selects. Raises UsageError if the run may not use `work_dir`."""
    if isinstance(resume, bool):
        path = next(reversed(list_checkpoints(work_dir)), None) if resume else None
    elif not (path := Path(resume)).is_file():
        raise UsageError(f"there is no checkpoint {resume} to resume from")
    is_continued = resume is True or (path is not None and path.resolve().parent == work_dir.resolve())
    validate_work_dir(work_dir, is_continued)
    return path


def validate_same_run(plan: TrainingPlan, checkpoint: TrainingCheckpoint) -> None:
    """Resuming with other classes, sizes or validation images would mix two runs in one directory."""
    stored = checkpoint.model
    differences = {key for key, value in plan.fingerprints.items() if stored.meta.get(key, value) != value}
    if stored.spec and plan.spec:
        stored_json, planned_json = replace(stored.spec, thresholds=None).to_json(), plan.spec.to_json()
        differences |= {
            _SPEC_KEY_NAMES.get(key, "classes")
            for key, value in planned_json.items()
            if json.dumps(stored_json.get(key), sort_keys=True) != json.dumps(value, sort_keys=True)
        }
    if differences:
        raise UsageError(
            f"cannot resume from {checkpoint.path}: this command differs from its run in the "
            f"{format_list(sorted(differences))}. Repeat the run's recipe, data and options, or give its config.py as "
            "the recipe, or start anew from it with --weights and --work-dir."
        )
