# ConvNeXt-Pico has T's widths, so the graft keeps every channel but one.
_base_ = ["_base_/distill.py"]

model = dict(backbone=dict(model_name="coatformer_t"), teacher=dict(model_name="convnext_pico.d1_in1k"))
