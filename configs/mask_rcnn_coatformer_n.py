# Ours, for a laptop: slim heads, few proposals, small images and a short schedule.
_base_ = ["_base_/mask_rcnn.py"]

custom_imports = dict(imports=["coatformer.openmmlab", "coatformer.openmmlab.sampler"])
model = dict(
    backbone=dict(model_name="coatformer_n", drop_path_rate=0.0, frozen_stages=2),
    neck=dict(in_channels=[32, 64, 128, 256], out_channels=48),
    rpn_head=dict(
        in_channels=48, feat_channels=48, anchor_generator=dict(scales=[4], ratios=[0.2, 0.5, 1.0, 2.0, 4.0])
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=48, finest_scale=28, roi_layer=dict(sampling_ratio=2)),
        bbox_head=dict(in_channels=48, fc_out_channels=256, reg_class_agnostic=True),
        mask_roi_extractor=dict(out_channels=48, finest_scale=28, roi_layer=dict(sampling_ratio=1)),
        mask_head=dict(in_channels=48, conv_out_channels=48, num_convs=2),
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(pos_iou_thr=0.55, min_pos_iou=0.2)),
        rpn_proposal=dict(nms_pre=300, max_per_img=400),
        rcnn=dict(sampler=dict(type="ClassBalancedSampler", num=160, pos_fraction=0.2)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=300), rcnn=dict(score_thr=0.02)),
)

train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
            dict(type="RandomChoiceResize", scales=[(256, 533), (288, 533), (320, 533)], keep_ratio=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ]
    ),
)
_base_.val_dataloader.dataset.pipeline[1].scale = (533, 320)
_base_.test_dataloader.dataset.pipeline[1].scale = (533, 320)

train_cfg = dict(max_epochs=12)
own_data_budget = dict(images=4000, max_epochs=100)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, begin=0, end=1, convert_to_iter_based=True),
    dict(type="PolyLR", begin=1, end=12, convert_to_iter_based=True),
]
optim_wrapper = dict(
    optimizer=dict(type="BatchedMuon", lr=4e-3),
    paramwise_cfg=dict(layer_decay=0.85, num_layers=None),
    clip_grad=dict(max_norm=5.0),
)
auto_scale_lr = dict(base_batch_size=4)
