# Ours, for a laptop: small crops, light augmentation and a short schedule.
_base_ = ["_base_/classify.py"]

model = dict(backbone=dict(model_name="coatformer_n", drop_path_rate=0.0), mixup=None)

_base_.train_dataloader.dataset.pipeline[0].update(
    input_size=96, scale=(0.5, 1.0), auto_augment=None, color_jitter=None, re_prob=0.0
)
_base_.val_dataloader.dataset.pipeline[0].update(input_size=96, crop_pct=0.9)
train_dataloader = dict(batch_size=64)
val_dataloader = dict(batch_size=64)

train_cfg = dict(max_epochs=12)
own_data_budget = dict(images=66_000, max_epochs=100)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, begin=0, end=1, convert_to_iter_based=True),
    dict(type="PolyLR", begin=1, end=12, convert_to_iter_based=True),
]
optim_wrapper = dict(optimizer=dict(type="BatchedMuon", lr=5e-3), paramwise_cfg=dict(layer_decay=0.75), clip_grad=None)
auto_scale_lr = dict(base_batch_size=64)
