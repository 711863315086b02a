"""The memory that prediction needs for many images and for large ones."""

import weakref
from pathlib import Path

import data_sets
import pytest
from PIL import Image
from runs import STORED, read_json

from coatformer import api
from coatformer.inference.predictor import Predictor
from coatformer.memory import peak_growth


@pytest.mark.slow
def test_predict_releases_records_after_each_batch(monkeypatch):
    class Score(float):
        pass

    alive, live_counts, predict = weakref.WeakSet(), [], Predictor.predict_batch

    def predict_and_track(self, *arguments):
        predictions = predict(self, *arguments)
        for prediction in predictions:
            prediction.records[0]["score"] = score = Score(len(live_counts))
            alive.add(score)
            live_counts.append(len(alive))
        return predictions

    monkeypatch.setattr(Predictor, "predict_batch", predict_and_track)
    monkeypatch.setattr("coatformer.tasks.classification.processing.ClassificationProcessor.max_batch_size", 2)
    result = api.predict(STORED / "classify", data_sets.write_class_directories("d"), "out")
    assert max(live_counts) <= 2 and [record["score"] for record in result.records] == list(range(10))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mask_rcnn", "upernet"])
def test_50_megapixel_image_stays_within_memory_bound(kind):
    Image.open(STORED / "input.png").resize((8660, 5774), Image.Resampling.NEAREST).save("large.jpg")
    if peak_growth(lambda: None) is None:
        pytest.skip("needs glibc and /proc, to measure memory")
    assert 1e8 < peak_growth(lambda: api.predict(STORED / kind, "large.jpg", "out")) < 2.5e9
    record = read_json("out/predictions.json")[0]
    size = Image.open(Path("out", record["mask"])).size if kind == "upernet" else record["segmentation"]["size"][::-1]
    assert tuple(size) == (8660, 5774)
