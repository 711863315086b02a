"""Writers of tiny detection data sets in each format, which share no code with the readers."""

import json
from pathlib import Path
from xml.sax.saxutils import escape

from data_sets import write_noise_image

WIDTH, HEIGHT = 64, 48
DETECTION_FORMATS = ["coco", "voc", "labelme", "yolo"]


def write_text(path, text, encoding="utf-8", newline="\n"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.replace("\n", newline).encode(encoding))


def build_scenes(count=4, names=("cat", "dog")):
    """Return, for each image, a list of (class name, [x, y, width, height])."""
    return [[(name, [2 + i + 12 * j, 5, 8, 10 + i]) for j, name in enumerate(names)] for i in range(count)]


def write_detection_labels(label_format, directory, scenes, images=None, image_options=None, **text_options):
    """Write `scenes` to `directory`, and their images, named by index, to `images` (by default the same directory)."""
    names = sorted({name for scene in scenes for name, _ in scene})
    for i in range(len(scenes)):
        write_noise_image(Path(images or directory, f"{i}.jpg"), **({"size": (WIDTH, HEIGHT)} | (image_options or {})))
    if label_format == "coco":
        files = {"annotations.json": json.dumps(build_coco(scenes, names), ensure_ascii=False, indent=1)}
    elif label_format == "yolo":
        files = {f"{i}.txt": format_yolo(scene, names) for i, scene in enumerate(scenes)}
        files["classes.txt"] = "\n".join(names) + "\n"
    elif label_format == "voc":
        files = {f"{i}.xml": format_voc(scene) for i, scene in enumerate(scenes)}
    else:
        files = {f"{i}.json": format_labelme(scene) for i, scene in enumerate(scenes)}
    for name, text in files.items():
        write_text(Path(directory, name), text, **text_options)


def build_coco(scenes, names):
    objects = [(i, name, box) for i, scene in enumerate(scenes) for name, box in scene]
    return dict(
        images=[dict(id=i, file_name=f"{i}.jpg", width=WIDTH, height=HEIGHT) for i in range(len(scenes))],
        categories=[dict(id=i, name=name) for i, name in enumerate(names)],
        annotations=[
            dict(id=n, image_id=i, category_id=names.index(name), bbox=box) for n, (i, name, box) in enumerate(objects)
        ],
    )


def format_yolo(scene, names):
    rows = [
        (names.index(n), (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT) for n, (x, y, w, h) in scene
    ]
    return "".join("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows)


def format_voc(scene):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = [
        f"<object><name>{escape(n)}</name>{box.format(x, y, x + w, y + h)}</object>" for n, (x, y, w, h) in scene
    ]
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return "\n".join(["<annotation>", size, *objects, "</annotation>"])


def format_labelme(scene):
    shapes = [dict(label=n, shape_type="rectangle", points=[[x, y], [x + w, y + h]]) for n, (x, y, w, h) in scene]
    return json.dumps(dict(shapes=shapes, imageWidth=WIDTH, imageHeight=HEIGHT), ensure_ascii=False, indent=1)


def get_scenes(data):
    """Return the samples in the form of `build_scenes`, in the order of their paths."""
    data.refuse_problems()
    samples = sorted(data.train + data.val, key=lambda sample: sample.path)
    return [[(name, item["bbox"]) for name, item in zip(s.classes, s.objects, strict=True)] for s in samples]


def find_note(data, text):
    """Return the only note that contains `text`."""
    (note,) = [note for note in data.notes if text in note]
    return note
