# A short run on one core. Few steps go furthest in the last stage, where a graft loses
# most, and small batches undo a graft.
_base_ = ["distill_coatformer_t.py"]

model = dict(teacher=dict(size=160), logit_weight=1.0, last_stage_only=True, uses=3)

_base_.train_dataloader.dataset.pipeline[0].update(input_size=160, color_jitter=None, color_jitter_prob=None)
_base_.val_dataloader.dataset.pipeline[0].update(input_size=160)
train_dataloader = dict(batch_size=48, sampler=dict(type="InfiniteSampler"))
val_dataloader = dict(batch_size=16)

train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=140, val_interval=140)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=20))
log_processor = dict(by_epoch=False)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=8),
    dict(type="PolyLR", by_epoch=False, begin=8, end=140),
]
optim_wrapper = dict(optimizer=dict(lr=1.5e-3, weight_decay=0.0), clip_grad=None)
auto_scale_lr = dict(base_batch_size=48)
