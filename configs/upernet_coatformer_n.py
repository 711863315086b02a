# Ours, for a laptop: a slim head, small crops and a short schedule.
_base_ = ["_base_/upernet.py"]

model = dict(
    data_preprocessor=dict(size=(256, 256)),
    backbone=dict(model_name="coatformer_n", drop_path_rate=0.0, frozen_stages=2),
    decode_head=dict(
        in_channels=[32, 64, 128, 256],
        channels=32,
        dropout_ratio=0.0,
        # From a std of 0.01, all weights first move towards the largest class, which caps the others' probabilities.
        init_cfg=dict(type="Normal", std=0.3, override=dict(name="conv_seg")),
        loss_decode=dict(_delete_=True, type="BalancedDiceLoss"),
    ),
    auxiliary_head=None,
)

train_dataloader = dict(
    batch_size=4,
    sampler=dict(type="DefaultSampler"),
    drop_last=True,
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", reduce_zero_label=True),
            dict(type="RandomResize", scale=(1024, 256), ratio_range=(0.85, 1.3), keep_ratio=True),
            dict(type="RandomCrop", crop_size=(256, 256)),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PhotoMetricDistortion", hue_delta=4, saturation_range=(0.8, 1.2), contrast_range=(0.8, 1.2)),
            dict(type="PackSegInputs"),
        ]
    ),
)
_base_.val_dataloader.dataset.pipeline[1].scale = (1024, 256)
_base_.test_dataloader.dataset.pipeline[1].scale = (1024, 256)
_base_.test_pipeline[1].scale = (1024, 256)

train_cfg = dict(_delete_=True, type="EpochBasedTrainLoop", max_epochs=12, val_interval=1)
default_hooks = dict(checkpoint=dict(by_epoch=True, interval=1))
own_data_budget = dict(images=4400, max_epochs=100)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, begin=0, end=1, convert_to_iter_based=True),
    dict(type="PolyLR", begin=1, end=12, convert_to_iter_based=True),
]
optim_wrapper = dict(
    optimizer=dict(type="BatchedMuon", lr=4e-3, weight_decay=0.05),
    paramwise_cfg=dict(layer_decay=0.85, head_lr_mult=3.0),
)
auto_scale_lr = dict(base_batch_size=4)
