"""Classifiers trained on imbalanced classes, wide images and 16-bit images."""

from pathlib import Path

import data_sets
import numpy as np
import pytest
from PIL import Image
from runs import read_json, train_classifier

from coatformer import api

pytestmark = pytest.mark.slow


def test_rare_classes_are_learned_and_weighted_equally(caplog):
    caplog.set_level("INFO", "coatformer")
    colors = [(200, 60, 60), (60, 200, 60), (60, 60, 200), (200, 200, 60), (60, 200, 200)]
    for name, count, color in zip("abcde", (70, 15, 6, 4, 4), colors, strict=True):
        for i in range(count):
            data_sets.write_noise_image(f"d/{name}/{i}.png", mean_color=color)
    assert train_classifier(batch_size=8, epochs=3).metrics == {"top1": 100, "balanced_top1": 100}
    assert "Never predicted" not in caplog.text
    untrained = train_classifier(
        batch_size=8, work_dir="untrained", epochs=1, cfg_options={"optim_wrapper.optimizer.lr": 0.0}
    )
    per_class = read_json("untrained/per_class.json")
    assert untrained.metrics["balanced_top1"] == pytest.approx(np.mean([row["top1"] for row in per_class.values()]))
    assert "Never predicted in validation: " in caplog.text


def test_object_at_edge_of_wide_image_is_classified():
    for name, color in (("red", (255, 0, 0)), ("blue", (0, 0, 255))):
        for i in range(20):
            image = Image.open(data_sets.write_noise_image(f"d/{name}/{i}.png", (160, 40)))
            image.paste(color, (130 * (i % 2), 0, 130 * (i % 2) + 30, 40))
            image.save(f"d/{name}/{i}.png")
    assert train_classifier(batch_size=8, epochs=8).metrics["top1"] == 100


def test_value_range_of_16_bit_images_is_stored_and_applied():
    rng = np.random.default_rng(0)
    for name, level in (("dark", 30), ("light", 180)):
        Path("d", name).mkdir(parents=True)
        for i in range(10):
            Image.fromarray(np.uint16(level + rng.integers(0, 60, (32, 32)))).save(f"d/{name}/{i}.png")
    assert train_classifier(batch_size=8, epochs=10).metrics["top1"] == api.evaluate("run", "d").metrics["top1"] == 100
    records = api.predict("run", "d", "out").records
    assert all(record["label"] == Path(record["file"]).parent.name for record in records)
