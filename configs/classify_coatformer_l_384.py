# L's 30 epochs on ImageNet-1K at 384, after classify_coatformer_l_in22k. The other settings are ConvNeXt-L's.
_base_ = ["_base_/classify.py"]

load_from = "work_dirs/classify_coatformer_l_in22k"
model = dict(backbone=dict(model_name="coatformer_l", drop_path_rate=0.3), mixup=None)

_base_.train_dataloader.dataset.pipeline[0].update(input_size=384)
_base_.val_dataloader.dataset.pipeline[0].update(input_size=384, crop_pct=1.0)
train_dataloader = dict(batch_size=16)
val_dataloader = dict(batch_size=16)

train_cfg = dict(max_epochs=30)
param_scheduler = [dict(type="CosineAnnealingLR", eta_min_ratio=0.02, begin=0, end=30, convert_to_iter_based=True)]
optim_wrapper = dict(
    optimizer=dict(lr=5e-5, weight_decay=1e-8), paramwise_cfg=dict(layer_decay=0.8, num_layers=12), clip_grad=None
)
auto_scale_lr = dict(base_batch_size=512)
