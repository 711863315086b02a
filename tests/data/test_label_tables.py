"""A CSV file gives the same data set as the equivalent class directories."""

import shutil
from pathlib import Path

import pytest
from data_sets import save_text, write_class_directories, write_noise_image

from coatformer.data.loading import read_data_set
from coatformer.errors import UsageError

LABELS = {f"00{i}": ("hot dog", "dog", "crème, brûlée")[i % 3] for i in range(9)}


def write_images(directory="images"):
    for name, label in LABELS.items():
        Path("d", directory).mkdir(parents=True, exist_ok=True)
        shutil.copy(write_noise_image(f"folders/{label}/{name}.jpg", (8, 8)), Path("d", directory))


def write_table(header, row, path="d/labels.csv"):
    rows = [row.format(name=name, label=label, n=int(name), id=int(name) % 3) for name, label in LABELS.items()]
    save_text(path, "\r\n".join([header, *rows, ""]))


def summarize_data_set(root):
    data = read_data_set(root)
    return data.problems, data.labels, [[(s.path.name, s.classes) for s in split] for split in (data.train, data.val)]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,breed", '{name},"{label}"'),
        ("\ufeffLabel ;File;Notes;", "{label} ;{name}.jpg;seen;"),
        ("sep=;\nMy photos;\n;\nphoto;what", "C:\\photos\\images\\{name}.jpg;{label}\n;"),
        ("image\tclass_id\tclass_name", "images/{name}.jpg\t{id}\t{label}"),
        ("id, label", '{n}, "{label}"'),  # a spreadsheet has taken the zeros off
        (",file,label", '{id},{name}.jpg,"{label}"'),
        ("", '{name}.jpg,"{label}"'),
    ],
)
def test_delimiters_and_headers_of_spreadsheets(header, row):
    write_images()
    write_table(header, row)
    assert summarize_data_set("d") == summarize_data_set("folders")


def test_integer_labels_with_decimal_point():
    write_images()
    write_table("file,label", "{name}.jpg,{id}.0")
    assert read_data_set("d").labels.names == ["0", "1", "2"]


def test_kaggle_test_images_and_submission_are_skipped():
    write_images("train")
    write_noise_image("d/test/000.jpg")
    write_table("id;label", "{name};{label}")
    save_text("d/test.csv", "id\n000")
    save_text("d/sample_submission.csv", "id,label\n000,0")
    assert summarize_data_set("d") == summarize_data_set("folders")


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": "file,label\n000.jpg,a\n001.jpg,b", "val.csv": "file,label\n002.jpg,b"},
        {"all.csv": "file,split,kind\n000.jpg,train,a\n001.jpg,Train,b\n002.jpg,valid,b\n004.jpg,train,"},
        {"all.csv": "filename, a, b, is_valid\n000.jpg, 1, 0, False\n001.jpg, 0, 1, False\n002.jpg, 0, 1, True"},
    ],
)
def test_splits_come_from_file_names_or_a_column(files):
    write_images()
    for name, text in files.items():
        save_text(Path("d", name), text)
    assert summarize_data_set("d")[::2] == ([], [[("000.jpg", ["a"]), ("001.jpg", ["b"])], [("002.jpg", ["b"])]])


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n000.jpg,a\n001.jpg,a\n002.jpg,b\n001.jpg,b",
        "file,label\n000.jpg,a\n001.jpg,a b\n002.jpg,b",
        "file,label\n000.jpg,a\n001.jpg,a|c",
        "file,label\n000.jpg,a\n001.jpg,a;c",
        'file,label\n000.jpg,a\n001.jpg,"a, c"',
        "file,label\n000.jpg,a\n001.jpg,b,a",
        "file,label\n000.jpg,['a']\n001.jpg,\"['a', 'b']\"",
        'file,choice\n000.jpg,a\n001.jpg,"{""choices"": [""a"", ""b""]}"',
        "file,Target\n000.jpg,3\n001.jpg,16 0",
        "file,tags\n001.jpg,haze road\n000.jpg,haze river\n002.jpg,clear road",
        "file,a,b\n000.jpg,1,0\n001.jpg,1,1",
    ],
)
def test_multiple_labels_per_image_are_rejected(text):
    write_images()
    save_text("d/labels.csv", text)
    with pytest.raises(UsageError, match=r"labels\.csv: it gives several labels to (images/)?001\.jpg"):
        read_data_set("d")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,colour,shape\n000.jpg,red,round", "'colour', 'shape'.*--label-source"),
        (b"file,class,xmin,ymin\n000.jpg,a,1,2", "boxes or masks"),
        (b"file,label\n000.jpg,", "no classes"),
        (b"file,label\ngone.jpg,a\n000.jpg,a\n001.jpg,b", "gone.jpg is missing"),
        (b"file,age\n000.jpg,1.5\n001.jpg,2.5\n002.jpg,0.2\n003.jpg,7.1", "measurements"),
    ],
)
def test_invalid_table_is_reported_with_its_cause(content, message):
    write_images()
    Path("d/labels.csv").write_bytes(content)
    with pytest.raises(UsageError, match=rf"labels\.csv: .*{message}"):
        read_data_set("d").refuse_problems()


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n0,tabby\n1,hound",
        "file,author\n" + "".join(f"{name}/{i}.png,{i % 2}\n" for name in ("cat", "dog") for i in range(5)),
        "file,label\n" + "".join(f"{name}/{i}.png,{name[0]}\n" for name in ("cat", "dog") for i in range(4)),
    ],
)
def test_unrelated_table_does_not_override_class_directories(text):
    before = summarize_data_set(write_class_directories("d"))
    save_text("d/about.csv", text)
    assert summarize_data_set("d") == before


def test_label_column_overrides_batch_directories():
    write_class_directories("d", ["monday", "tuesday"], 2)
    save_text("d/a.csv", "file,label\nmonday/0.png,a\nmonday/1.png,b\ntuesday/0.png,a\ntuesday/1.png,b")
    assert read_data_set("d").labels.names == ["a", "b"]


@pytest.mark.parametrize(
    "header", ["index,image_id,label", ",id,label", "id,image,label", "Unnamed: 0,number,animal", "a,b,label"]
)
def test_row_index_is_not_the_image_column(header):
    for index in range(12):
        write_noise_image(f"d/images/{index}.png")
    lines = [f"{row},{index},{('cat', 'dog')[index % 2]}" for row, index in enumerate([*range(1, 12), 0])]
    save_text("d/labels.csv", "\n".join([header, *lines]))
    if header == "a,b,label":
        with pytest.raises(UsageError, match="columns 1, 2 all name images"):
            read_data_set("d")
    else:
        data = read_data_set("d")
        actual = {int(sample.path.stem): sample.classes for sample in data.train + data.val}
        assert actual == {index: [("cat", "dog")[index % 2]] for index in range(12)}


def test_spreadsheet_errors_are_not_classes():
    for index in range(12):
        write_noise_image(f"d/images/{index}.png")
    save_text("d/labels.csv", "file,label\n" + "".join(f"{i}.png,{('EU', 'NA', '#N/A')[i % 3]}\n" for i in range(12)))
    data = read_data_set("d")
    assert data.labels.names == ["EU", "NA"] and "the class 'NA' seems to hold images without" in data.problems[0]
