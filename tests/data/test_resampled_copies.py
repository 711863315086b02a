"""Resized and recompressed copies of training images are not scored, and images that are only similar are."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from coatformer.data.loading import read_data_set, read_evaluation_set


def draw_image(seed):
    patches = np.random.default_rng(seed).integers(40, 216, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((128, 96), Image.Resampling.BICUBIC)


def save_image(image, name, **options):
    Path("d", name).parent.mkdir(parents=True, exist_ok=True)
    image.save(Path("d", name), **options)


def write_splits(*directories):
    for i, directory in enumerate(directories):
        for seed in range(6 * i, 6 * i + 6):
            save_image(draw_image(seed), Path(directory, "ab"[seed % 2], f"{seed}.jpg"), quality=95)


def get_stems(samples):
    return {sample.path.stem for sample in samples}


@pytest.mark.parametrize("split_name", ["val", "test"])
def test_copies_are_left_out_and_an_image_with_a_small_mark_is_not(split_name):
    write_splits("train", "val", "test")
    save_image(draw_image(0), f"{split_name}/a/recompressed.jpg", quality=60)
    save_image(draw_image(2).resize((64, 48)), f"{split_name}/a/reduced.png")
    save_image(draw_image(4).resize((160, 160)), f"{split_name}/a/stretched.webp")
    ImageDraw.Draw(marked := draw_image(1)).rectangle((60, 40, 62, 42), "black")
    save_image(marked, f"{split_name}/b/marked.jpg", quality=95)
    data = read_data_set("d")
    scored = read_evaluation_set("d", data.task, data.labels, data.split, split_name=split_name).val
    assert len(scored) == 7 and "marked" in get_stems(scored)
    assert split_name == "test" or scored == data.val


def test_generated_split_keeps_copies_together_and_is_reproduced():
    write_splits("", "")
    for seed in range(12):
        save_image(draw_image(seed).resize((80, 60)), f"{'ab'[seed % 2]}/{seed}.webp")
    data = read_data_set("d")
    assert data.val and get_stems(data.train).isdisjoint(get_stems(data.val))
    assert read_data_set("d", split=data.split).val == data.val
    assert read_evaluation_set("d", data.task, data.labels, data.split).val == data.val


def test_frames_of_a_fixed_camera_are_not_copies():
    rng = np.random.default_rng(0)
    for i in range(16):
        frame = np.asarray(draw_image(i % 2)) + rng.integers(0, 6, (96, 128, 3), dtype=np.uint8)
        save_image(Image.fromarray(frame), f"{'train' if i < 12 else 'val'}/{'ab'[i % 2]}/{i}.jpg")
    assert get_stems(read_data_set("d").val) == {"12", "13", "14", "15"}


@pytest.mark.parametrize(("scene_count", "frame_count"), [(1, 10), (5, 6), (10, 2)])
def test_generated_split_of_fixed_cameras_with_faint_defects_keeps_its_fraction(scene_count, frame_count):
    rng = np.random.default_rng(0)
    for i in range(scene_count * frame_count):
        frame = np.asarray(draw_image(i // frame_count)) + rng.integers(0, 3, (96, 128, 3), dtype=np.uint8)
        frame[40:42, 3 * i : 3 * i + 3] -= 20 * (i % 2)
        save_image(Image.fromarray(frame), f"{('good', 'defective')[i % 2]}/{i}.jpg", quality=92)
    assert len(read_data_set("d").val) == scene_count * frame_count / 5


def test_several_sizes_of_one_image_are_all_copies():
    write_splits("train", "val")
    for width in (80, 96, 160, 200):
        save_image(draw_image(0).resize((width, width * 3 // 4)), f"val/a/width_{width}.jpg", quality=90)
    assert len(read_data_set("d").val) == 6
