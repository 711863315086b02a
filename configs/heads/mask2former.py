_base_ = ["mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py"]
custom_imports = dict(imports=["coatformer.openmmlab"])

model = dict(backbone=dict(_delete_=True, type="CoAtFormerBackbone", model_name="coatformer_t"))
