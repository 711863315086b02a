_base_ = ["mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"]
custom_imports = dict(imports=["coatformer.openmmlab"])

model = dict(backbone=dict(_delete_=True, type="CoAtFormerBackbone", model_name="coatformer_t"))
