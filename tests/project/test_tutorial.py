"""The tutorial's commands run, in order, on drawn images in BCCD's layout."""

import csv
import subprocess
import sys
from collections import Counter
from pathlib import Path

import data_sets
import numpy as np
import pytest
from doc_pages import list_code_blocks, split_commands
from PIL import Image, ImageDraw
from runs import NARROW_FLAGS, ROOT, read_json

from coatformer import api

SHORT_RUN_FLAGS = ["--epochs", "1", "--batch-size", "2", *NARROW_FLAGS, "model.backbone.depths=[1,0,0,0]"]
SPLIT_SIZES = {"train": 4, "val": 3, "test": 2}
CELLS = {"Platelets": (10, "indigo"), "RBC": (20, "salmon"), "WBC": (28, "blue")}  # diameter and color
RUN_WITHOUT_PYTORCH = "import sys; sys.modules['torch'] = None; from coatformer.cli import main; sys.exit(main())"


def draw_bccd(root):
    """Each image has one cell of each class."""
    rng = np.random.default_rng(0)
    for split, image_count in SPLIT_SIZES.items():
        stems = [f"{split}_{index}" for index in range(image_count)]
        data_sets.save_text(root / f"ImageSets/Main/{split}.txt", "\n".join(stems))
        for stem in stems:
            path, objects = root / f"JPEGImages/{stem}.jpg", ""
            image = Image.open(data_sets.write_noise_image(path, (96, 64), rng.integers(150, 215, 3)))
            for column, (name, (diameter, color)) in zip(rng.permutation(3), CELLS.items(), strict=True):
                x, y = 32 * column + 2, rng.integers(2, 62 - diameter)
                box = {"xmin": x, "ymin": y, "xmax": x + diameter, "ymax": y + diameter}
                ImageDraw.Draw(image).ellipse(list(box.values()), color)
                coordinates = "".join(f"<{tag}>{value}</{tag}>" for tag, value in box.items())
                objects += f"<object><name>{name}</name><bndbox>{coordinates}</bndbox></object>"
            image.save(path)
            annotation = f"<annotation><filename>{path.name}</filename>{objects}</annotation>"
            data_sets.save_text(root / f"Annotations/{stem}.xml", annotation)


def run_command(cli, program, *arguments):
    """The commands that need a network are replaced: the data is drawn, and PyTorch is blocked instead of absent."""
    if arguments[0] == "predict":  # so that a barely trained model detects objects
        arguments += ("--threshold", "0")
    if program == "git":
        draw_bccd(Path(arguments[-1], "BCCD"))
    elif program == "coatformer":
        size_flags = [] if "--weights" in arguments else ["--size", "64"]
        status, _, error = cli(*arguments, *(size_flags + SHORT_RUN_FLAGS if arguments[0] == "train" else []))
        assert status == 0, error
    elif program == ".venv-onnx/bin/coatformer":
        subprocess.run([sys.executable, "-c", RUN_WITHOUT_PYTORCH, *arguments], check=True)
    else:
        assert (program, *arguments[:1]) in {("python", "-m"), (".venv-onnx/bin/pip", "install")}


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.slow
def test_tutorial_commands_write_the_described_results(cli, monkeypatch):
    monkeypatch.setattr("coatformer.workflows.compare._TIMING_ROUNDS", 1)
    for language, code in list_code_blocks(ROOT / "docs/tutorial.md"):
        if language == "python":
            exec(code, {})
        else:
            for words in split_commands(code):
                run_command(cli, *words)

    first, second = (api.Predictor(f"work_dirs/{name}", threshold=0) for name in ("first", "mask_rcnn_coatformer_n"))
    assert (first.spec.labels.names, first.spec.labels.values) == (["RBC", "WBC"], [1, 2])
    assert (second.spec.labels.names, second.spec.labels.values) == (["RBC", "WBC", "Platelets"], [1, 2, 3])
    assert first.spec.size == second.spec.size == 64

    counts = read_rows("counts/predictions.csv")
    assert len(counts) == len(list(Path("prelabeled/Annotations").iterdir())) == SPLIT_SIZES["test"]
    for row in counts:
        expected_counts = Counter(record["label"] for record in first(row.pop("file")).records)
        assert row == {name: str(expected_counts[name]) for name in ("RBC", "WBC")}

    for directory, split in (("review", "val"), ("comparison", "test")):
        expected_files = [f"JPEGImages/{split}_{index}.jpg" for index in range(SPLIT_SIZES[split])]
        assert sorted(row["file"] for row in read_rows(f"{directory}/per_image.csv")) == expected_files
    for directory in ("work_dirs/first", "review", "comparison"):
        assert "WBC" in Path(directory, "report.html").read_text(encoding="utf-8")
    assert Path("work_dirs/checks/BCCD.jpg").is_file() and Path("detections/pictures/test_0.jpg.jpg").is_file()

    expected, records = second("new_photos/test_0.jpg").scores, read_json("detections/predictions.json")
    actual = [record["score"] for record in records if record["file"].endswith("test_0.jpg")]
    assert len(expected) and max(actual) == pytest.approx(expected.max(), abs=1e-3)
