# The ImageNet-1K recipe of DeiT and Swin, which the paper follows.
# T, S, B and L start from random weights, as in the paper. With --data they start from the pretrained ones.
_base_ = ["runtime.py"]

model = dict(
    type="TimmClassifier",
    backbone=dict(model_name="coatformer_t", drop_path_rate=0.2),
    num_classes=1000,
    label_smoothing=0.1,
    mixup=dict(mixup_alpha=0.8, cutmix_alpha=1.0),
)

_image = dict(
    type="TimmTransform", input_size=224, interpolation="bicubic", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)
_augmented = dict(_image, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel")
_loader = dict(batch_size=128, num_workers=8, persistent_workers=True, collate_fn=dict(type="default_collate"))
_folders = dict(type="ClassFolders", data_root="data/imagenet")
train_dataloader = dict(
    _loader,
    sampler=dict(type="DefaultSampler", shuffle=True),
    drop_last=True,
    dataset=dict(_folders, split="train", pipeline=[_augmented]),
)
val_dataloader = dict(
    _loader,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(_folders, split="val", pipeline=[dict(_image, crop_pct=0.875, crop_mode="center")]),
)
val_evaluator = dict(type="ClassScores")
test_cfg = None

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=300, val_interval=1)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, begin=0, end=20, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.01, begin=20, end=300, convert_to_iter_based=True),
]
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05),
    constructor="LayerDecayConstructor",
    paramwise_cfg=dict(layer_decay=1.0),
    clip_grad=dict(max_norm=5.0),
)
auto_scale_lr = dict(enable=False, base_batch_size=1024)
