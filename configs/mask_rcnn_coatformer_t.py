_base_ = ["_base_/mask_rcnn.py"]

model = dict(backbone=dict(model_name="coatformer_t"), neck=dict(in_channels=[64, 128, 256, 512]))
optim_wrapper = dict(paramwise_cfg=dict(num_layers=6))
