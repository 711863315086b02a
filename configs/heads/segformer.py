_base_ = ["mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py"]
custom_imports = dict(imports=["coatformer.openmmlab"])

model = dict(backbone=dict(_delete_=True, type="CoAtFormerBackbone", model_name="coatformer_t"))
