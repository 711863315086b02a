# ConvNeXt's 36-epoch COCO schedule, which the paper follows, for both detectors.
_base_ = ["mmdet::_base_/datasets/coco_instance.py", "runtime.py"]

default_scope = "mmdet"
visualizer = dict(type="DetLocalVisualizer")

_short_sides = dict(type="RandomChoiceResize", scales=[(side, 1333) for side in range(480, 801, 32)], keep_ratio=True)
_crop = [
    dict(type="RandomChoiceResize", scales=[(400, 1333), (500, 1333), (600, 1333)], keep_ratio=True),
    dict(type="RandomCrop", crop_type="absolute_range", crop_size=(384, 600), allow_negative_crop=True),
]
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="RandomChoice", transforms=[[_short_sides], [*_crop, _short_sides]]),
            dict(type="PackDetInputs"),
        ]
    )
)

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=36, val_interval=1)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, begin=0, end=1000),
    dict(type="MultiStepLR", by_epoch=True, milestones=[27, 33], gamma=0.1),
]
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=0.05),
    constructor="LayerDecayConstructor",
    paramwise_cfg=dict(layer_decay=0.95, num_layers=12),
)
auto_scale_lr = dict(enable=False, base_batch_size=16)
# A device sees two images, too few for BatchNorm, so the statistics are shared across GPUs. With pretrained weights,
# model.backbone.norm_eval=True freezes them instead.
sync_bn = "torch"
