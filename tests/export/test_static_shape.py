"""`export --size`: a file whose input has no symbolic dimension, and that predicts images of any size."""

import shutil

import data_sets
import numpy as np
import onnx
import pytest
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed
from PIL import Image
from runs import STORED, read_json

from coatformer import api

IMAGE = Image.open(STORED / "input.png").convert("RGB")  # 96×64


def get_input_shape(path):
    (value,) = onnx.load(path).graph.input
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


@pytest.mark.slow
def test_static_detector_equals_its_model_and_fits_other_images(cli):
    assert cli("export", STORED / "mask_rcnn", "--out", "static.onnx", "--size", "64x96")[0] == 0
    assert get_input_shape("static.onnx") == [1, 3, 64, 96]
    reference, predictor = (api.Predictor(model, threshold=0.2) for model in (STORED / "mask_rcnn", "static.onnx"))
    # Both pad the second image to 96 columns.
    for image in (IMAGE.resize((300, 200)), IMAGE.resize((70, 64))):
        expected, actual = reference(image), predictor(image)
        assert expected.labels.tolist() == actual.labels.tolist() != []
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
        assert (expected.masks == actual.masks).mean() > 0.999

    # With the file's predictions as labels, `test` scores 100 only if it fits a portrait image in the same way.
    data = data_sets.write_shapes("d")
    content = read_json(data, "annotations/instances_val2017.json")
    IMAGE.resize((120, 150)).save(data / "val2017/portrait.png")
    records = predictor(data / "val2017/portrait.png").records
    assert records and all(record["segmentation"]["size"] == [150, 120] for record in records)
    objects = [
        dict(id=i, image_id=1, category_id=record["category_id"], bbox=record["bbox"])
        for i, record in enumerate(records, 1)
    ]
    for entry in content["images"]:
        (data / "val2017" / entry["file_name"]).unlink()
    content |= dict(images=[dict(id=1, file_name="portrait.png")], annotations=objects)
    data_sets.save_json(data / "annotations/instances_val2017.json", content)
    assert api.evaluate("static.onnx", data).metrics["bbox_mAP"] == pytest.approx(100)
    with pytest.raises(api.UsageError, match="static input shape 64×96"):
        api.Predictor("static.onnx", size=128)


@pytest.mark.slow
def test_static_segmenter_keeps_its_tiles(monkeypatch):
    """Tracing is slow, so the stored file's graph gets the example's shape."""

    def load_static_graph(_module, example, dynamic_axes, _outputs):
        assert not dynamic_axes
        graph = onnx.load(STORED.parent / "format_2/upernet.onnx")
        make_input_shape_fixed(graph.graph, "image", list(example.shape))
        return graph

    monkeypatch.setattr("coatformer.export.onnx_file.to_onnx", load_static_graph)
    shutil.copytree(STORED.parent / "format_2/upernet", "tiled")
    config = read_json("tiled/config.json")
    config["preprocessing"] |= {"factor": 1.0, "overlap": 16}
    data_sets.save_json("tiled/config.json", config)
    with pytest.raises(api.UsageError, match="square tiles"):
        api.export("tiled", "static.onnx", size=(64, 96))
    api.export("tiled", "static.onnx", size=64)
    assert get_input_shape("static.onnx") == [1, 3, 64, 64]
    image, predictor = IMAGE.resize((200, 130)), api.Predictor("static.onnx")
    expected = api.Predictor("tiled")(image).classes
    assert (predictor(image).classes != expected).mean() < 0.001 < expected.std()
    assert predictor(IMAGE.resize((90, 40))).classes.shape == (40, 90)  # its tiles are padded


@pytest.mark.parametrize(("kind", "size"), [("classify", 8), ("mask_rcnn", (640, 32)), ("upernet", (64, 64, 64))])
def test_invalid_size_is_refused(kind, size):
    with pytest.raises(api.UsageError, match="size"):
        api.export(STORED / kind, "static.onnx", size=size)
