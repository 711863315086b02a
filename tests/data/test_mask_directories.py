"""Masks in each layout, and with each meaning of their values."""

from pathlib import Path

import numpy as np
import pytest
from data_sets import build_stripes, save_mask, save_text, write_mask_directories, write_noise_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coatformer.data.description import Labels
from coatformer.data.loading import list_input_paths, read_data_set, read_evaluation_set
from coatformer.data.masks import read_mask, to_user_mask
from coatformer.errors import UsageError

COLORS = [(0, 0, 0), (250, 0, 10), (0, 128, 0)]
PALETTE = [channel for color in COLORS for channel in color]


def read_first_mask(data):
    return read_mask(data.root / "masks" / "0.png", data.labels)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("img_dir/{}", "ann_dir/{}"),
        ("images/{}", "annotations/{}"),
        ("{}/images", "{}/masks"),
        ("{}_images", "{}_masks"),
        ("{}", "{}annot"),
        ("{}/data", "{}/labels"),
        ("{}/image_2", "{}/semantic"),
        ("images/images/{}", "images/gt/{}"),
    ],
)
def test_layouts(images, masks):
    for split, count in (("training", 3), ("validation", 2)):
        write_mask_directories("d", count=count, images=images.format(split), masks=masks.format(split))
    data = read_data_set("d")
    assert (data.task, len(data.train), len(data.val), data.problems) == ("segmentation", 3, 2, [])
    assert data.get_relative_name(data.val[1].mask) == f"{masks.format('validation')}/1.png"


def test_voc_lists_select_the_images():
    root = write_mask_directories("d/VOC2012", (0, 1, 255), images="JPEGImages", masks="SegmentationClass")
    write_noise_image(root / "JPEGImages" / "for_detection_only.jpg")
    (root / "ImageSets" / "Segmentation").mkdir(parents=True)
    for name, text in (("train", "0\r\n1\r\n2\r\n"), ("val", "3\n4\n\n"), ("trainval", "0\n1\n2\n3\n4")):
        (root / "ImageSets" / "Segmentation" / f"{name}.txt").write_text(text, encoding="utf-8-sig")
    data = read_data_set("d")
    assert ([sample.path.stem for sample in data.val], len(data.train), data.problems) == (["3", "4"], 3, [])


@pytest.mark.parametrize("mode", ["L", "1", "RGB"])
def test_0_and_255_are_two_classes(mode):
    for path in (write_mask_directories("d", (0, 255)) / "masks").iterdir():
        Image.open(path).convert(mode).save(path)
    data = read_data_set("d")
    assert (data.labels.values, data.labels.ignore) == ([0, 255], None)
    assert np.array_equal(read_first_mask(data), build_stripes([0, 1]))


def test_each_palette_index_is_a_class():
    data = read_data_set(write_mask_directories("d", palette=PALETTE))
    assert data.labels.values == [0, 1, 2]
    written = to_user_mask(read_first_mask(data), data.labels)
    assert np.array_equal(written, build_stripes([0, 1, 2]))
    assert np.array_equal(written.convert("RGB"), build_stripes(COLORS))


@pytest.mark.parametrize("label_map", [False, True])
def test_each_color_is_a_class(label_map):
    root = write_mask_directories("d", COLORS)
    if label_map:
        text = "# label:color_rgb:parts:actions\r\nbackground:0,0,0::\r\nfire: hot:250,0,10::\r\n草:0,128,0::\r\n"
        (root / "labelmap.txt").write_text(text, encoding="utf-8-sig")
    data = read_data_set(root)
    names = ["background", "fire: hot", "草"] if label_map else ["#000000", "#fa000a", "#008000"]
    assert np.array_equal(np.array(data.labels.names)[read_first_mask(data)], build_stripes(names))
    assert np.array_equal(to_user_mask(read_first_mask(data), data.labels), build_stripes(COLORS))


def test_inconsistent_palettes_are_read_by_color():
    root = write_mask_directories("d", palette=PALETTE)
    save_mask(root / "masks" / "0.png", build_stripes([2, 0, 1]), PALETTE[3:] + PALETTE[:3])
    data = read_data_set(root)
    assert np.array_equal(to_user_mask(read_first_mask(data), data.labels), build_stripes(COLORS))


@pytest.mark.parametrize(
    ("values", "ignore", "classes"),
    [
        ((0, 1, 5), 0, (255, 0, 1)),
        ((0, 1, 11), 11, (0, 1, 255)),
        ((0, 1, 255), None, (0, 1, 255)),
        ((0, 1, 11), None, (0, 1, 2)),
        ((0, 300, 7), None, (0, 2, 1)),
    ],
)
def test_ignore_index_maps_to_unlabeled(values, ignore, classes):
    data = read_data_set(write_mask_directories("d", values), ignore_index=ignore)
    assert np.array_equal(read_first_mask(data), build_stripes(classes))


def test_unnamed_value_is_an_error():
    Path(write_mask_directories("d", (0, 1, 11)), "classes.txt").write_text("sky\nroad\n")
    with pytest.raises(UsageError, match=r"no name for 11.*--ignore-index"):
        read_data_set("d").refuse_problems()
    assert read_data_set("d", ignore_index=11).labels.names == ["sky", "road"]


def test_all_invalid_masks_are_reported():
    masks = write_mask_directories("d") / "masks"
    save_mask(masks / "0.png", build_stripes([0, 1], size=(24, 20)))
    Image.open(masks / "1.png").save(masks / "1.jpg")
    Image.open(masks / "3.png").save(masks / "3.png", "JPEG")
    for name in ("1.png", "2.png"):
        (masks / name).unlink()
    problems = "\n".join(read_data_set("d").problems)
    for expected in (
        "masks/0.png: it is 24×20",
        "masks/1.jpg: a mask cannot be a JPEG",
        "images/2.png: it has no",
        "3.png",
    ):
        assert expected in problems


def test_too_many_values_are_rejected():
    masks = write_mask_directories("d") / "masks"
    save_mask(masks / "0.png", np.random.default_rng(0).integers(0, 256, (40, 48, 3)))
    with pytest.raises(UsageError, match="smoothed"):
        read_data_set("d").refuse_problems()


@given(values=st.lists(st.integers(0, 65535), min_size=2, max_size=9, unique=True), color=st.booleans())
def test_mask_round_trip(tmp_path_factory, values, color):
    path, labels = tmp_path_factory.mktemp("mask") / "a.png", Labels([], values, colour_masks=color)
    classes = build_stripes(range(len(values)))
    to_user_mask(classes, labels).save(path)
    assert np.array_equal(read_mask(path, labels), classes)


@pytest.mark.parametrize(
    ("name", "ignore", "classes"), [("camvid", 11, 11), ("ade20k-sample", 0, 15), ("labelme/voc", None, 21)]
)
@pytest.mark.slow
def test_public_data_sets(shared, name, ignore, classes):
    data = read_data_set(shared / name, ignore_index=ignore)
    assert (len(data.labels.names), data.problems) == (classes, [])
    assert data.train and data.val


def test_roboflow_adjacent_masks():
    for path in (write_mask_directories("d", images="train") / "masks").iterdir():
        path.rename(f"d/train/{path.stem}_mask.png")
    data = read_data_set("d")
    assert sorted((s.path.name, s.mask.name) for s in data.train + data.val) == [
        (f"{i}.png", f"{i}_mask.png") for i in range(5)
    ]


@pytest.mark.parametrize("lists", ["ImageSets/Segmentation", "splits"])
def test_unlisted_images_form_the_training_split(lists):
    (write_mask_directories("d") / lists).mkdir(parents=True)
    Path("d", lists, "trainval.txt").write_text("0\n1\n2\n3\n4")
    Path("d", lists, "val.txt").write_text("1.png\n4.png")
    data = read_data_set("d")
    assert ["".join(sample.path.stem for sample in split) for split in (data.train, data.val)] == ["023", "14"]


def test_gray_label_map_is_read_by_color():
    Path(write_mask_directories("d", (0, 255)), "labelmap.txt").write_text("cell:255,255,255::\nbackground:0,0,0::")
    data = read_data_set("d")
    assert np.array_equal(np.array(data.labels.names)[read_first_mask(data)], build_stripes(["background", "cell"]))


@pytest.mark.parametrize(("names", "expected"), [("road\ncar\nbike", "road"), ("void\nroad\ncar", "road")])
def test_names_do_not_shift_when_0_is_ignored(names, expected):
    Path(write_mask_directories("d"), "classes.txt").write_text(names)
    labels = read_data_set("d", ignore_index=0).labels
    assert labels.names[labels.values.index(1)] == expected


@pytest.mark.parametrize(
    ("values", "outlier_values"), [((0, 255), [0, 1]), ((0, 255), [0] * 20 + [254] + [255] * 20), ((0, 1, 2), COLORS)]
)
def test_inconsistent_mask_is_reported(values, outlier_values):
    save_mask(write_mask_directories("d", values) / "masks" / "3.png", build_stripes(outlier_values))
    with pytest.raises(UsageError, match=r"masks/3\.png"):
        read_data_set("d").refuse_problems()


def read_class_name_map(data, sample):
    return np.array([*data.labels.names, ""])[
        read_mask(sample.mask, data.labels, sample.mask_values).clip(max=len(data.labels.names))
    ]


def replace_masks(root, build_mask, suffix="png"):
    for path in sorted((write_mask_directories(root) / "masks").iterdir()):
        path.unlink()
        build_mask(int(path.stem)).save(path.with_suffix(f".{suffix}"))
    return read_data_set(root)


def draw_block(value, size=(24, 20)):
    mask = np.zeros((size[1], size[0], *np.shape(value)), np.uint8)
    mask[size[1] // 4 : -size[1] // 4, size[0] // 4 : -size[0] // 4] = value
    return Image.fromarray(mask)


@pytest.mark.parametrize("value", [3, 6, 255, (200, 30, 90)])
@pytest.mark.parametrize("method", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
def test_interpolated_masks_are_rejected(value, method):
    (problem,) = replace_masks("d", lambda _: draw_block(value).resize((48, 40), method)).problems
    assert "interpolation" in problem and "masks/0.png" in problem


def test_thin_and_named_boundary_classes_are_accepted():
    assert not replace_masks(
        "d", lambda _: Image.fromarray(build_stripes([0] * 9 + [1, 0] + [2] * 37).astype("u1"))
    ).problems
    assert replace_masks("e", lambda _: Image.fromarray(build_stripes([0] * 10 + [1] + [2] * 37).astype("u1"))).problems
    save_text("e/classes.txt", "outside\noutline\ninside")
    assert not read_data_set("e").problems


@pytest.mark.parametrize(
    ("values", "text", "expected"),
    [
        ((0, 128, 255), "a\nb\nc", "a b c"),
        ((0, 128, 255), "a\nb\nvoid", "a b "),
        ((0, 50, 100), "a\nb\nc", "a b c"),
        ((0, 85, 170, 255), "", "0 85 170 255"),
        ((0, 1, 255), "a\nb\nc", "a b "),
        ((0, 1, 65535), "", "0 1 "),
        ((0, 1, 2), "a\n#1\n#c", "a #1 #c"),
    ],
)
def test_gray_levels_map_to_names(values, text, expected):
    save_text(write_mask_directories("d", values) / "classes.txt", text)
    data = read_data_set("d")
    first = min(data.train + data.val, key=lambda sample: sample.path)
    assert not data.problems and np.array_equal(read_class_name_map(data, first), build_stripes(expected.split(" ")))


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("_classes.csv", "Pixel Value, Class\n0, a\n7, c\n3, #b", (0, 3, 7)),
        ("class_dict.csv", "name;r;g;b\na;0;0;0\n#b;250;0;10\nc;0;128;0", COLORS),
        ("label_colors.txt", "# colours\n0 0 0 a\n250 0 10 #b\n0 128 0 c", COLORS),
        ("label_colors.txt", "0 0 0 a\n250 0 10 #b\n0 128 0 c", (0, 1, 2)),
        ("labelmap.txt", "# label:color_rgb:parts:actions\na:0,0,0::\n#b:250,0,10::\nc:0,128,0:head,foot:", COLORS),
    ],
)
def test_class_name_file_formats(name, text, values):
    save_text(write_mask_directories("d", values, images="default", masks="defaultannot") / name, text)
    data = read_data_set("d")
    first = min(data.train + data.val, key=lambda sample: sample.path)
    assert not data.problems and np.array_equal(read_class_name_map(data, first), build_stripes(["a", "#b", "c"]))


def test_classes_match_by_name_between_splits_and_in_evaluation():
    save_text(write_mask_directories("d/train") / "classes.txt", "sky\nroad\ncar")
    save_text(write_mask_directories("d/val", (2, 0, 1)) / "classes.txt", "road\ncar\nsky")
    data = read_data_set("d")
    for scored in (data, *(read_evaluation_set(root, "segmentation", data.labels, None) for root in ("d", "d/val"))):
        assert np.array_equal(read_class_name_map(data, scored.val[0]), build_stripes(["sky", "road", "car"]))
    save_text("d/val/classes.txt", "road\nbus\nsky")
    scored = read_evaluation_set("d", "segmentation", data.labels, None)
    assert scored.val[0].mask_values == [2, 0, None] and "lacks these classes: bus" in scored.notes[-1]


def test_negative_values_are_unlabeled():
    data = replace_masks("d", lambda _: Image.fromarray(build_stripes([0, -1, 1, -100]).astype(np.int32)), "tif")
    assert (data.labels.values, data.problems) == ([0, 1], [])
    assert np.array_equal(read_mask("d/masks/0.tif", data.labels), build_stripes([0, 255, 1, 255]))


@pytest.mark.parametrize(
    "pixels", [[(0, 0, 0, 0), (0, 0, 0, 255)], [(9, 0), (9, 255)], [(0, 0, 0, 0), (0, 0, 0, 255), (255, 0, 0, 255)]]
)
def test_transparency_distinguishes_classes(pixels):
    data = replace_masks("d", lambda _: Image.fromarray(build_stripes(pixels).astype(np.uint8)))
    classes = read_first_mask(data)
    assert not data.problems and np.array_equal(classes, build_stripes(range(len(pixels))))
    to_user_mask(classes, data.labels).save("predicted.png")
    assert np.array_equal(read_mask("predicted.png", data.labels), classes)


@pytest.mark.parametrize("numbers", [lambda i: range(i + 3), lambda i: [0, 3 * i + 1, 3 * i + 3, 3 * i + 2]])
def test_unnamed_instance_ids_are_rejected(numbers):
    data = replace_masks("d", lambda i: Image.fromarray(build_stripes(numbers(i)).astype(np.uint8)))
    assert "look like instance ids" in data.problems[0]
    save_text("d/classes.txt", "\n".join("abcdefghijklmnop"))
    assert not read_data_set("d").problems


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_mismatch_is_reported(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    write_noise_image(write_mask_directories("d") / "images/1.png", (48, 40), exif=exif)
    (problem,) = read_data_set("d").problems
    assert "EXIF" in problem and "images/1.png" in problem
    Image.open("d/masks/1.png").save("d/masks/1.png", exif=exif)
    assert not read_data_set("d").problems


def test_resumed_run_keeps_its_classes():
    save_text(write_mask_directories("d", (0, 128, 255)) / "classes.txt", "a\nb\nc")
    earlier = Labels(["0", "128"], [0, 128], 255)
    data = read_data_set("d", "segmentation", labels=earlier)
    assert (data.labels, data.problems, data.train[0].classes) == (earlier, [], ["0", "128"])


def write_cityscapes(image_directory, name, values):
    for split in ("train", "val"):
        write_noise_image(f"d/{image_directory}/{split}/town/{name}_leftImg8bit.png", (48, 40))
        for kind, pixels in dict(labelIds=values, instanceIds=[26000, 26001], color=COLORS).items():
            save_mask(f"d/gtFine/{split}/town/{name}_gtFine_{kind}.png", build_stripes(pixels))


def test_cityscapes_has_its_19_classes():
    write_cityscapes("leftImg8bit", "town_000000_000019", (7, 1, 26, 9))
    data = read_data_set("d")
    assert (len(data.labels.names), data.problems, len(list_input_paths("d"))) == (19, [], 2)
    for read in (data, read_evaluation_set("d", "segmentation", data.labels, data.split)):
        assert np.array_equal(read_class_name_map(read, read.val[0]), build_stripes(["road", "", "car", ""]))


def test_cvat_cityscapes_has_its_own_classes():
    write_cityscapes("imgsFine/leftImg8bit", "frame_1", (0, 2, 1))
    save_text("d/label_colors.txt", "250 0 10 fire engine\n0 128 0 tree")
    data = read_data_set("d")
    assert np.array_equal(read_class_name_map(data, data.val[0]), build_stripes(["background", "tree", "fire engine"]))


def test_masks_in_an_unsupported_layout_are_not_inputs():
    write_mask_directories("d", images="leaves")
    assert "look like masks of others" in read_data_set("d").problems[0]
    assert {path.parent.name for path in list_input_paths("d")} == {"leaves"}
    assert len(list_input_paths(write_mask_directories("e", images="train", masks="trainannot"))) == 5


def test_masks_without_images_are_not_classes():
    for name in ("SegmentationClass", "SegmentationObject"):
        write_mask_directories("d", images="../elsewhere", masks=name)
    assert "there are no photos of the same names" in read_data_set("d").problems[0]


def test_validation_list_never_becomes_the_training_split():
    save_text(write_mask_directories("d") / "ImageSets/Segmentation/val.txt", "3\n4")
    assert [len(split) for split in (read_data_set("d").train, read_data_set("d").val)] == [3, 2]
    save_text("d/ImageSets/Segmentation/train.TXT", "0")
    assert len(read_data_set("d").train) == 1
    save_text("d/ImageSets/Segmentation/train.TXT", "")
    assert "train.TXT: it lists no images" in read_data_set("d").problems[0]


def test_mixed_foreground_values_are_rejected():
    data = replace_masks("d", lambda i: Image.fromarray(build_stripes([0, 255 if i < 2 else 1]).astype(np.uint8)))
    assert "two classes, 0 and 255" in " ".join(data.problems)
