# The whole network, for two hours on one core. The maps give many targets for each crop and the probabilities only one,
# whose noise would undo the graft, so the maps weigh most.
_base_ = ["distill_coatformer_t_cpu.py"]

model = dict(logit_weight=0.1, last_stage_only=False, uses=1)
train_dataloader = dict(batch_size=64)
train_cfg = dict(max_iters=800, val_interval=200)
default_hooks = dict(checkpoint=dict(interval=50))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=16),
    dict(type="PolyLR", by_epoch=False, begin=16, end=800),
]
optim_wrapper = dict(optimizer=dict(lr=4e-4))
auto_scale_lr = dict(base_batch_size=64)
