"""A pretraining run: its inputs, its checkpoints and the model directories that it writes."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..data.loading import read_data_set
from ..data.split import compute_fingerprint
from ..errors import UsageError
from ..models.compilation import compile_blocks
from ..runtime.atomic import write_atomically
from ..runtime.devices import choose_device
from ..weights.checkpoints import extract_backbone
from ..weights.network import create_network
from ..weights.origin import Origin
from ..weights.store import StoredModel, open_model, save_model_directory
from ..weights.strict import load_state_dict_strictly
from .augmentation import load_images
from .loop import CPU_CROPS, GPU_CROPS, CropSettings, Progress, fit_projections, train_students
from .loss import get_class_names
from .step import GradientStep
from .student import Student
from .teacher import Teacher

logger = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL = 60  # seconds
_GPU_HYPERPARAMETERS = {"learning_rate": 1.5e-3, "logit_weight": 1.0}
_GPU_OVERRIDES = {"coatformer_n": {"learning_rate": 3.5e-3, "logit_weight": 1.5}}
_CPU_HYPERPARAMETERS = {"learning_rate": 8e-4, "logit_weight": 0.05}  # the logits of a small batch are noisy targets


def pretrain(
    data: Path,
    work_dir: Path,
    student_names: Sequence[str],
    teacher_weights: Mapping[str, float],
    minutes: float,
    crop_settings: Sequence[CropSettings] = (),
) -> None:
    """Distill the teachers into each student, and write `work_dir/ARCHITECTURE`. A repeated call resumes.

    Students and teachers are MODELs. The students must be classifiers of the teachers' classes.
    """
    if not minutes > 0:
        raise UsageError(f"--minutes must be positive, not {minutes}")
    device = choose_device()
    crop_settings = crop_settings or (GPU_CROPS if device.type == "cuda" else CPU_CROPS)
    dataset = read_data_set(data, "distillation")
    dataset.refuse_problems()
    teachers = {crops: _create_teachers(teacher_weights, crops.size, device) for crops in crop_settings}
    small_crops, large_crops = crop_settings[0], crop_settings[-1]
    initial_models = [open_model(name) for name in student_names]
    students = {
        x.require_spec().architecture: _create_student(x, teachers[small_crops], device) for x in initial_models
    }
    if len(students) < len(student_names):
        raise UsageError(f"the students must be of different sizes, not {', '.join(student_names)}")
    samples = dataset.train + dataset.val
    images = load_images([sample.path for sample in samples], device, (os.cpu_count() or 1) // 4)

    checkpoint_path = work_dir / "pretraining.pth"
    arguments = {
        "images": compute_fingerprint(samples),
        "students": list(student_names),
        "teachers": list(teacher_weights.items()),
    }
    if checkpoint_path.exists():
        progress = _load_checkpoint(checkpoint_path, arguments, students)
    else:
        progress = Progress()
        for student in students.values():
            fit_projections(student, teachers[small_crops], lambda: small_crops.sample_batch(images))
    steps = {x: GradientStep(list(students.values()), teachers[x], x.sample_batch(images)) for x in crop_settings}

    checkpoint_time = progress.seconds
    for losses in train_students(steps, images, 60 * minutes, progress):
        if progress.seconds >= min(checkpoint_time + _CHECKPOINT_INTERVAL, 60 * minutes):
            if not losses.isfinite().all():
                raise UsageError(f"the loss is not finite at step {progress.step_count}. Repeat the command to resume.")
            logger.info("%.0f s, %d crops, losses %s", progress.seconds, progress.crop_count, losses.sum(1).tolist())
            _save_checkpoint(checkpoint_path, arguments, students, progress)
            checkpoint_time = progress.seconds

    teacher_sources = {source for teacher in teachers[small_crops] for source in teacher.sources}
    for initial_model, (architecture, student) in zip(initial_models, students.items(), strict=True):
        spec, sources = initial_model.require_spec(), sorted({*initial_model.sources, *teacher_sources})
        preprocessing = spec.preprocessing | {"input_size": (3, large_crops.size, large_crops.size)}
        origin = Origin(len(images), initial_model.name, teachers[small_crops][0].name, sources)
        spec = replace(spec, preprocessing=preprocessing, origin=origin)
        save_model_directory(work_dir / architecture, spec, student.network.state_dict(), {})


def _create_teachers(teacher_weights: Mapping[str, float], size: int, device: torch.device) -> list[Teacher]:
    teachers = [Teacher(name, size, weight, match_student_grid=True) for name, weight in teacher_weights.items()]
    for teacher in teachers if device.type == "cuda" else ():
        teacher.to(device)
        teacher.net.to(torch.bfloat16, memory_format=torch.channels_last)
    return teachers


def _create_student(initial_model: StoredModel, teachers: Sequence[Teacher], device: torch.device) -> Student:
    spec, class_names = initial_model.require_spec(), get_class_names(teachers)
    if not (spec.is_timm and class_names and spec.labels.names == class_names):
        raise UsageError(f"the student {initial_model.source} and a teacher must be classifiers of the same classes")
    network = create_network(spec.architecture, num_classes=len(class_names), **spec.model_args)
    load_state_dict_strictly(network, extract_backbone(initial_model.state_dict)[0], initial_model.source)
    network.to(device)
    if device.type != "cuda":
        return Student(network, teachers, **_CPU_HYPERPARAMETERS)
    compile_blocks(network, cuda_graphs=False)  # `GradientStep` captures the whole step
    return Student(network, teachers, **_GPU_OVERRIDES.get(spec.architecture, _GPU_HYPERPARAMETERS))


def _save_checkpoint(path: Path, arguments: dict[str, Any], students: dict[str, Student], progress: Progress) -> None:
    states = {name: [student.state_dict(), student.optimizer.state_dict()] for name, student in students.items()}
    with write_atomically(path) as temporary_path:
        torch.save({"arguments": arguments, "progress": asdict(progress), "students": states}, temporary_path)


def _load_checkpoint(path: Path, arguments: dict[str, Any], students: dict[str, Student]) -> Progress:
    checkpoint = torch.load(path, "cpu")
    for name, value in checkpoint["arguments"].items():
        if value != arguments[name]:
            raise UsageError(f"{path} is of a run with other {name} ({value}). Give those, or another --work-dir.")
    for name, (state_dict, optimizer_state) in checkpoint["students"].items():
        students[name].load_state_dict(state_dict)
        students[name].optimizer.load_state_dict(optimizer_state)
    return Progress(**checkpoint["progress"])
