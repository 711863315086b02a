"""A random data set, written in each format and as Windows tools encode it, reads back unchanged."""

import csv
import io
from collections import Counter

import numpy as np
import pytest
from data_sets import save_mask, write_noise_image
from hypothesis import given, settings
from hypothesis import strategies as st
from label_writers import DETECTION_FORMATS, HEIGHT, WIDTH, build_scenes, get_scenes, write_detection_labels, write_text
from pycocotools import mask as rle

from coatformer.data.loading import read_data_set
from coatformer.data.masks import read_mask
from coatformer.data.objects import find_duplicates, normalize_segmentation

CLASS_NAMES = st.sampled_from(["cat", "hot dog", "no", "007", "crème brûlée", "猫", "a & <b>", 'say "x"'])
BOXES = st.tuples(st.integers(0, WIDTH // 2), st.integers(0, HEIGHT // 2), st.integers(2, 9), st.integers(2, 9))
SCENES = st.lists(
    st.lists(st.tuples(CLASS_NAMES, BOXES), min_size=1, max_size=3, unique_by=str), min_size=2, max_size=4
)
TEXT_OPTIONS = st.fixed_dictionaries(
    dict(encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), newline=st.sampled_from(["\n", "\r\n"]))
)


@pytest.mark.parametrize("label_format", DETECTION_FORMATS)
@settings(max_examples=10)
@given(scenes=SCENES, text_options=TEXT_OPTIONS)
def test_detection_round_trip(tmp_path_factory, label_format, scenes, text_options):
    root, scenes = tmp_path_factory.mktemp("data"), [[(name, list(box)) for name, box in scene] for scene in scenes]
    for split in ("train", "val"):
        write_detection_labels(label_format, root / split, scenes, **text_options)
    assert get_scenes(read_data_set(root)) == scenes * 2


@pytest.mark.parametrize("label_format", ["coco", "labelme", "yolo"])  # XML declares such an encoding
@pytest.mark.parametrize("newline", ["\r\n", "\r\r\n"])
def test_detection_labels_in_windows_1252(label_format, newline):
    scenes = build_scenes(names=["Käfer", "crème brûlée"])
    write_detection_labels(label_format, "d", scenes, encoding="cp1252", newline=newline)
    assert get_scenes(read_data_set("d")) == scenes


@pytest.mark.slow
@given(
    labels=st.lists(st.sampled_from(["cat", "hot dog", "niño", "gâteau", "10 µm", "kid’s", "a, b"]), max_size=4),
    delimiter=st.sampled_from(",;\t| "),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    order=st.permutations([0, 1, 2]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_table_round_trip(tmp_path_factory, labels, delimiter, encoding, order, quoting):
    root, labels = tmp_path_factory.mktemp("data"), [*labels, "x", "y"]
    rows = [(f"{split} {i}.png", label, split) for split in ("train", "val") for i, label in enumerate(labels)]
    for name, *_ in rows:
        write_noise_image(root / "images" / name, (8, 8))
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([row[i] for i in order] for row in [("File", "Label", "Part"), *rows])
    write_text(root / "labels.csv", text.getvalue(), encoding)
    data = read_data_set(root)
    actual = [(s.path.name, *s.classes, split) for split in ("train", "val") for s in getattr(data, split)]
    assert (sorted(actual), data.problems) == (sorted(rows), [])


@settings(max_examples=10)
@given(st.lists(CLASS_NAMES, min_size=2, max_size=5, unique=True), st.booleans(), TEXT_OPTIONS, st.integers(0, 99))
def test_mask_directory_round_trip(tmp_path_factory, names, has_palette, text_options, seed):
    root, generator = tmp_path_factory.mktemp("data"), np.random.default_rng(seed)
    masks = [np.kron(generator.integers(len(names), size=(3, 3)), np.ones((8, 8), int)) for _ in range(4)]
    for i, mask in enumerate(masks):
        write_noise_image(root / "images" / f"{i}.png", (24, 24))
        save_mask(root / "masks" / f"{i}.png", mask, list(range(0, 240, 16)) if has_palette else None)
    write_text(root / "classes.txt", "\n".join(names), **text_options)
    data = read_data_set(root)
    assert (data.labels.names, data.problems, len(data.train + data.val)) == (names, [], 4)
    assert all(np.array_equal(read_mask(s.mask, data.labels), masks[int(s.path.stem)]) for s in data.train + data.val)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 0.001, 0.5, 1]))
def test_rle_from_pycocotools_is_valid_only_at_its_own_size(width, height, density):
    mask = np.random.default_rng(width).random((height, width)) < density
    counts = rle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    encoded = dict(size=[height, width], counts=counts)
    assert normalize_segmentation(encoded, width, height, Counter()) == encoded
    with pytest.raises(ValueError, match="do not add up"):
        normalize_segmentation(dict(size=[height, width + 1], counts=counts), width + 1, height, Counter())


@given(st.integers(0, 999))
def test_duplicate_search_matches_an_exhaustive_comparison(seed):
    generator = np.random.default_rng(seed)
    originals = generator.uniform(1, 140, (30, 4))
    shifted = originals + generator.uniform(-0.04, 0.04, (30, 4)) * originals[:, [2, 3, 2, 3]]
    masks = [dict(bbox=box, segmentation=[[0, 0, 1, 0, 0, i + 1]]) for i, box in enumerate(originals.tolist())]
    duplicates = find_duplicates(
        masks + [dict(bbox=box) for box in shifted.tolist()], [*range(30)] * 2, (300, 300), Counter()
    )
    assert duplicates == set(30 + np.flatnonzero(rle.iou(originals, shifted, [0] * 30).diagonal() >= 0.9))
