"""One module per label format. A format extends the base class of its task, and is registered in `FORMATS`."""

from pkgutil import resolve_name

from .base import Format

# For a directory with labels for several tasks, the first detected format gives the default task.
_REGISTERED = (
    "coco:Coco",
    "cityscapes:Cityscapes",
    "labelme_masks:LabelmeMasks",
    "mask_directories:MaskDirectories",
    "voc:Voc",
    "labelme:Labelme",
    "yolo:Yolo",
    "label_table:LabelTable",
    "class_directories:ClassDirectories",
)
FORMATS: list[type[Format]] = [resolve_name(f"{__name__}.{name}") for name in _REGISTERED]
