"""Class names and labels come from the right source, or the disagreement is an error."""

from pathlib import Path

import pytest
from data_sets import save_json, write_class_directories, write_mask_directories, write_noise_image
from label_writers import build_coco, build_scenes, get_scenes, write_detection_labels, write_text

from coatformer.data.loading import read_data_set
from coatformer.errors import UsageError

NUMBERED_NAMES = [
    "1 dog\n0 cat",
    "0: cat\n\n1: dog",
    "1: 'dog',\n0: 'cat',",
    "id,name\n1,dog\n0,cat",
    "1\tdog\n0\tcat",
    "dog 1\ncat 0",
    "dog=1\ncat=0",
]


@pytest.mark.parametrize("text", NUMBERED_NAMES)
@pytest.mark.parametrize("label_format", ["yolo", "voc", "masks"])
def test_ids_in_a_class_name_file_are_no_part_of_the_names(label_format, text):
    if label_format == "masks":
        write_mask_directories("d", (0, 1), 3)
    else:
        write_detection_labels(label_format, "d", build_scenes())
    write_text("d/classes.txt", text, newline="\r\n")
    data = read_data_set("d")
    assert (data.labels.names, data.problems) == (["cat", "dog"], [])
    assert data.labels.values == [0, 1] if label_format == "masks" else get_scenes(data) == build_scenes()


@pytest.mark.parametrize(
    "names", [["20 km/h", "30 km/h"], ["class 1", "class 0"], ["iPhone 12", "Pixel 7"], ["1", "0"]]
)
def test_numbers_that_are_no_ids_stay_in_the_names(names):
    write_detection_labels("yolo", "d", build_scenes())
    write_text("d/classes.txt", "\n".join(names))
    assert read_data_set("d").labels.names == names


def test_ids_from_one_do_not_name_class_zero():
    write_detection_labels("yolo", "d", build_scenes())
    write_text("d/classes.txt", "1 cat\n2 dog")
    assert "class 0, which classes.txt does not name" in read_data_set("d").problems[0]


@pytest.mark.parametrize(
    ("heading", "values"),
    [("license_category", "xyxyxyxyxy"), ("tags", "xyxyxyxyxy"), ("class", "xxxxxxxxxx"), ("label", "0000111111")],
)
def test_column_that_differs_from_the_class_directories_needs_a_label_source(heading, values):
    paths = sorted(write_class_directories("d").glob("*/*"))
    rows = [f"{path.relative_to('d')},{value}" for path, value in zip(paths, values, strict=True)]
    write_text("d/metadata.csv", "\n".join([f"file,{heading}", *rows]))
    with pytest.raises(UsageError, match=f"class directories disagree.*--label-source '{heading}'"):
        read_data_set("d")
    assert read_data_set("d", label_source=heading).labels.names == sorted(set(values))
    assert read_data_set("d", label_source="directories").labels.names == ["cat", "dog"]


def test_qualified_heading_does_not_decide_the_class_column():
    for i in range(4):
        write_noise_image(f"d/{i}.png", (8, 8))
    rows = "".join(f"\n{i}.png,{'xy'[i // 2]},{'ab'[i % 2]}" for i in range(4))
    write_text("d/table.csv", f"file,license_category,class_name{rows}")
    assert read_data_set("d").labels.names == ["a", "b"]
    write_text("d/table.csv", f"file,license_category,animal{rows}")
    with pytest.raises(UsageError, match="could be in 'license_category', 'animal'"):
        read_data_set("d")


@pytest.mark.parametrize(
    ("label_format", "name", "text"),
    [
        ("yolo", "extra.xml", "<annotation></annotation>"),
        ("yolo", "extra.json", "[[1, 2, 3, 4]]"),
        ("voc", "batch2.csv", "extra.jpg,cat,1,2,3,4"),
        ("coco", "extra.txt", "cat 1 2 3 4"),
    ],
)
def test_unread_file_about_an_unlabeled_image_is_a_problem(label_format, name, text):
    write_detection_labels(label_format, "d", build_scenes())
    write_noise_image("d/extra.jpg", (64, 48))
    assert not read_data_set("d").problems
    write_text(Path("d", name), text)
    assert name in read_data_set("d").problems[0]


@pytest.mark.parametrize("name", ["Unlabeled", "test"])
def test_class_of_unlabeled_images_needs_a_choice(name):
    write_class_directories("d", ["cat", "dog", name], 2)
    assert f"the class '{name}' seems to hold images without a label" in read_data_set("d").problems[0]
    assert read_data_set("d", unlabeled_images="skip").labels.names == ["cat", "dog"]
    assert name in read_data_set("d", unlabeled_images="background").labels.names


def test_coco_images_without_annotations_are_background_unless_skipped():
    write_detection_labels("coco", "d", scenes := build_scenes(2) + [[]] * 8)
    assert get_scenes(read_data_set("d")) == scenes
    assert get_scenes(read_data_set("d", unlabeled_images="skip")) == scenes[:2]
    assert get_scenes(read_data_set("d", unlabeled_images="background")) == scenes


@pytest.mark.parametrize(("label_format", "suffix"), [("yolo", ".txt"), ("voc", ".xml"), ("labelme", ".json")])
@pytest.mark.parametrize("stem", ["IMG", "img{}", "0a1b2c3d-img"])
def test_label_file_name_may_differ_in_case_suffix_or_hash(label_format, suffix, stem):
    write_detection_labels(label_format, "d", build_scenes())
    Path("d/3.jpg").rename("d/img.jpg")
    Path(f"d/3{suffix}").rename(f"d/{stem.format(suffix)}{suffix}")
    assert get_scenes(read_data_set("d")) == build_scenes()


def test_nested_voc_objects_are_read_and_deleted_ones_are_not():
    write_detection_labels("voc", "d", scenes := build_scenes())
    text = Path("d/0.xml").read_text().replace("<name>", "<deleted>1</deleted><name>", 1)
    write_text("d/0.xml", text.replace("</size>", "</size><objects>").replace("</ann", "</objects></ann"))
    assert get_scenes(read_data_set("d")) == [scenes[0][1:], *scenes[1:]]


@pytest.mark.parametrize("text", ["0 0 0 road\n128 0 0 crack", "road:0,0,0::\ncrack:128,0,0::"])
def test_colors_in_classes_txt_are_no_part_of_the_names(text):
    write_text(write_mask_directories("d", (0, 1), 3) / "classes.txt", text)
    assert read_data_set("d").labels.names == ["road", "crack"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("about.txt", "The image extra.jpg has no labels yet."),
        ("about.txt", "There is no test split, and 1.jpg is blurred."),
        ("settings.json", '{"split": 0.2, "seed": 1}'),
    ],
)
def test_prose_and_settings_are_neither_labels_nor_splits(name, text):
    write_detection_labels("voc", "d", build_scenes())
    write_noise_image("d/extra.jpg")
    write_text(Path("d", name), text)
    assert not read_data_set("d").problems


def write_tables(**texts):
    for i in range(12):
        write_noise_image(f"d/images/{i}.png", (8, 8))
    for stem, text in texts.items():
        write_text(f"d/{stem}.csv", text)


def format_rows(header, indices, suffix=""):
    return "\n".join([header, *(f"{i}.png,{'ab'[i % 2]}{suffix}" for i in indices)])


def count_images(**options):
    data = read_data_set("d", **options)
    data.refuse_problems()
    return len(data.train + data.val)


def test_prediction_table_is_used_only_if_selected_or_alone():
    write_tables(predictions=format_rows("image,label", range(8, 12)))
    assert count_images() == 4
    write_tables(labels=format_rows("image,label", range(8)))
    assert (count_images(), count_images(label_source="predictions.csv")) == (8, 4)


def test_table_with_scores_is_not_merged_with_labels():
    scored = format_rows("image,label,confidence", range(8, 12), ",0.9")
    write_tables(labels=format_rows("image,label", range(8)), output=scored)
    assert "output.csv have confidence scores" in read_data_set("d").problems[0]
    assert (count_images(label_source="labels.csv"), count_images(label_source="csv")) == (8, 12)


def test_coco_predictions_are_not_merged_with_labels():
    write_detection_labels("coco", "d", build_scenes(8))
    content = build_coco(build_scenes(8), ["cat", "dog"])
    save_json("d/annotations.json", build_coco(scenes := build_scenes(4), ["cat", "dog"]))
    save_json("d/output.json", content | {"annotations": [item | {"score": 0.9} for item in content["annotations"]]})
    assert "output.json have confidence scores" in read_data_set("d").problems[0]
    Path("d/output.json").rename("d/predictions.json")
    assert get_scenes(read_data_set("d")) == scenes


@pytest.mark.parametrize(
    ("values", "placeholder"),
    [("-1 0 1", "-1"), ("-999 a b", "-999"), ("nan a b", "nan"), ("-1 1", None), ("-2 -1 0", None), ("Na K", None)],
)
def test_placeholder_for_a_missing_label_is_not_a_class(values, placeholder):
    names = values.split()
    write_tables(labels="\n".join(["image,label", *(f"{i}.png,{names[i % len(names)]}" for i in range(12))]))
    problems = read_data_set("d").problems
    assert f"the class '{placeholder}' seems" in problems[0] if placeholder else not problems
    assert read_data_set("d", unlabeled_images="skip").labels.names == sorted(set(names) - {placeholder})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.yaml", "names:\n  0: cat\n  1: dog\n  1: bird", "key '1' occurs 2 times"),
        ("data.yaml", "names: [cat, dog]\nnames: [dog, cat]", "key 'names' occurs 2 times"),
        ("classes.txt", "0 cat\n1 dog\n1 bird", "class 1 is both 'bird' and 'dog'"),
        ("notes.json", '{"categories": [{"id": 0, "name": "a"}, {"id": 0, "name": "b"}]}', "class 0 is both"),
    ],
)
def test_repeated_class_id_is_an_error(name, text, message):
    write_detection_labels("yolo", "d", build_scenes())
    Path("d/classes.txt").unlink()
    write_text(Path("d", name), text)
    with pytest.raises(UsageError, match=message):
        read_data_set("d")
