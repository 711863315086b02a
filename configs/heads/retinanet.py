_base_ = ["mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"]
custom_imports = dict(imports=["coatformer.openmmlab"])

model = dict(backbone=dict(_delete_=True, type="CoAtFormerBackbone", model_name="coatformer_t"))
