# A million crops on one GPU, going on from the shipped weights, with photos that fill an epoch in seconds.
_base_ = ["distill_coatformer_t.py"]

train_dataloader = dict(batch_size=512, num_workers=14, sampler=dict(type="InfiniteSampler"))
val_dataloader = dict(num_workers=2)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=2000, val_interval=500)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=500))
log_processor = dict(by_epoch=False)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=40),
    dict(type="PolyLR", by_epoch=False, begin=40, end=2000),
]
optim_wrapper = dict(optimizer=dict(lr=1e-3))
auto_scale_lr = dict(base_batch_size=512)
