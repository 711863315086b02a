"""`coatformer demo`: draw a data set, train on it, and predict images that the model has not seen."""

import itertools
import logging
from pathlib import Path

from ..data.shapes import draw_shapes
from ..inference.predict import predict
from ..training.run import train
from ..training.run_directory import Run

logger = logging.getLogger(__name__)

_SIZE, _TRAINING_IMAGES, _VALIDATION_IMAGES, _EPOCHS = 128, 280, 40, 2


def demo(epochs: int | None = None) -> Run:
    """Leave the drawn images, the run and its predictions in a new directory under `work_dirs/`."""
    work_dir = _create_work_dir(Path("work_dirs"))
    data_root, output_directory = work_dir / "shapes", work_dir / "predictions"
    logger.info("Drawing %d images of shapes in %s.", _TRAINING_IMAGES + _VALIDATION_IMAGES, data_root)
    draw_shapes(data_root, _TRAINING_IMAGES, _VALIDATION_IMAGES, _SIZE)
    run = train(
        "mask_rcnn_coatformer_n",
        data=data_root,
        weights="none",
        work_dir=work_dir,
        size=_SIZE,
        batch_size=4,
        epochs=_EPOCHS if epochs is None else epochs,
    )
    predict(run.folder, [data_root / "val2017"], output_directory)
    logger.info(
        "Pictures of its predictions, on images that it was not trained on, are in %s.", output_directory / "pictures"
    )
    return run


def _create_work_dir(parent: Path) -> Path:
    for number in itertools.count(1):
        work_dir = parent / ("demo" if number == 1 else f"demo_{number}")
        if not work_dir.exists():
            break
    work_dir.mkdir(parents=True)
    return work_dir
