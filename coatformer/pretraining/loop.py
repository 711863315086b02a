"""Train several students for a given time, on small crops first and then mostly on large ones."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .augmentation import sample_batch
from .loss import compute_targets
from .step import GradientStep
from .student import Student
from .teacher import Teacher

_LARGE_CROPS_START = 0.65  # the fraction of the time after which two steps in three take large crops
_DECAY_START = 0.15
_WARMUP_STEPS = 100
_CALIBRATION_BATCHES = 12


@dataclass(frozen=True)
class CropSettings:
    size: int
    batch_size: int
    min_area: float
    mix_probability: float

    def sample_batch(self, images: Tensor) -> Tensor:
        return sample_batch(images, self.batch_size, self.size, self.min_area, self.mix_probability)


GPU_CROPS = (
    CropSettings(size=160, batch_size=384, min_area=0.16, mix_probability=0.6),
    CropSettings(size=224, batch_size=256, min_area=0.35, mix_probability=0.4),
)
CPU_CROPS = (  # a CPU sees each image about once, so mixing adds little
    CropSettings(size=128, batch_size=48, min_area=0.2, mix_probability=0.15),
    CropSettings(size=192, batch_size=32, min_area=0.4, mix_probability=0.1),
)


@dataclass
class Progress:
    """What a checkpoint holds beside the students."""

    seconds: float = 0.0
    step_count: int = 0
    crop_count: int = 0


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def fit_projections(student: Student, teachers: Sequence[Teacher], sample_pixels: Callable[[], Tensor]) -> None:
    pixel_batches = (sample_pixels() for _ in range(_CALIBRATION_BATCHES))
    student.feature_loss.fit_projections([(student(x), compute_targets(teachers, x)) for x in pixel_batches])


def train_students(
    steps: dict[CropSettings, GradientStep], images: Tensor, seconds: float, progress: Progress
) -> Iterator[Tensor]:
    """Update the students and `progress` until `seconds` have passed, and yield each step's losses.

    `steps` has the small crops first and the large ones last.
    """
    small_crops, large_crops = next(iter(steps)), next(reversed(steps))
    start_time = time.monotonic() - progress.seconds
    while (fraction := progress.seconds / seconds) < 1:
        crops = large_crops if fraction >= _LARGE_CROPS_START and progress.step_count % 3 else small_crops
        losses = steps[crops](crops.sample_batch(images))
        factor = min((progress.step_count + 1) / _WARMUP_STEPS, 1, (1 - fraction) / (1 - _DECAY_START))
        for student in steps[crops].students:
            student.update_weights(factor)
        progress.step_count += 1
        progress.crop_count += crops.batch_size
        progress.seconds = time.monotonic() - start_time
        yield losses
