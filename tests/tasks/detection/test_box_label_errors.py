"""Each kind of error in an image's boxes is found, named and ranked above correct labels."""

import numpy as np
import pytest

from coatformer.tasks.detection.label_errors import find_label_errors
from coatformer.tasks.detection.operating_point import ImageObjects

BOXES = [dict(label=i % 2, bbox=[100 * i, 0, 50, 50]) for i in range(4)]
DETECTIONS = [box | {"score": 0.9, "bbox": [box["bbox"][0] + 2, 1, 50, 48]} for box in BOXES]


def find_last_error(objects, detections=DETECTIONS):
    images = [ImageObjects("", DETECTIONS, BOXES)] * 10 + [ImageObjects("", detections, objects)]
    *others, error = find_label_errors(images, np.array([20, 20, 0]))
    return error, max(other.score for other in others)


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        ([], ("missing", None, 0, [2, 1, 50, 48])),
        ([dict(label=1, bbox=[0, 0, 50, 50])], ("wrong class", 1, 0, [0, 0, 50, 50])),
        ([dict(label=0, bbox=[24, 0, 50, 50])], ("misplaced", 0, 0, [24, 0, 50, 50])),
    ],
)
def test_error_is_named_and_ranked_first(replacement, expected):
    error, other_score = find_last_error([*replacement, *BOXES[1:]])
    assert error[1:] == expected and error.score > other_score + 0.3


def test_crowds_and_unlabeled_classes_are_not_errors():
    crowd = dict(label=0, bbox=[0, 0, 90, 90], iscrowd=1)
    unlabeled = dict(label=2, bbox=[0, 200, 50, 50], score=0.99)
    error, other_score = find_last_error([crowd, *BOXES[1:]], [*DETECTIONS, unlabeled])
    assert error.score <= other_score < 0.2


def test_image_without_objects_and_detections_has_no_error():
    assert find_last_error([], [])[0] == (0, "", None, None, None)
