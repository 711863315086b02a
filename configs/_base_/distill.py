# Ours: the network learns from a pretrained teacher, on photos that need no labels. See docs/grafting.md.
_base_ = ["runtime.py"]

_normalisation = dict(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
model = dict(
    type="Distiller",
    backbone=dict(model_name="coatformer_t", drop_path_rate=0.0),
    teacher=dict(model_name="convnext_tiny.fb_in1k", size=224),
    logit_weight=0.3,
    graft_crops=3600,
    last_stage_only=False,
    **_normalisation,
)

_image = dict(type="TimmTransform", input_size=224, interpolation="bicubic", **_normalisation)
_augmented = dict(_image, is_training=True, scale=(0.3, 1.0), color_jitter=(0.3, 0.3, 0.4, 0.08), color_jitter_prob=0.5)
_loader = dict(batch_size=128, num_workers=16, persistent_workers=True, collate_fn=dict(type="default_collate"))
train_dataloader = dict(
    _loader,
    sampler=dict(type="DefaultSampler", shuffle=True),
    drop_last=True,
    dataset=dict(type="Photos", data_root="data/imagenet/train", pipeline=[_augmented]),
)
val_dataloader = dict(
    _loader,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="Photos",
        data_root="data/imagenet/val",
        step=50,
        pipeline=[dict(_image, crop_pct=0.875, crop_mode="center")],
    ),
)
val_evaluator = dict(type="Similarity")
test_cfg = None

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=100, val_interval=1)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, begin=0, end=2, convert_to_iter_based=True),
    dict(type="PolyLR", begin=2, end=100, convert_to_iter_based=True),
]
# Small batches undo a graft, and so do larger steps than these.
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="BatchedMuon", lr=2e-3, weight_decay=0.05),
    constructor="LayerDecayConstructor",
    paramwise_cfg=dict(layer_decay=1.0),
    clip_grad=dict(max_norm=5.0),
)
auto_scale_lr = dict(enable=False, base_batch_size=256)
