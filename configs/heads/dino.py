_base_ = ["mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py"]
custom_imports = dict(imports=["coatformer.openmmlab"])

model = dict(backbone=dict(_delete_=True, type="CoAtFormerBackbone", model_name="coatformer_t", out_indices=(1, 2, 3)))
