_base_ = ["_base_/cascade_mask_rcnn.py"]

model = dict(backbone=dict(model_name="coatformer_t", drop_path_rate=0.4), neck=dict(in_channels=[64, 128, 256, 512]))
optim_wrapper = dict(paramwise_cfg=dict(layer_decay=0.7, num_layers=6))
