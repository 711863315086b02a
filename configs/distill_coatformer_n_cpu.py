# The graft with which the weights in the package began, on one core.
_base_ = ["distill_coatformer_t_cpu.py"]

model = dict(backbone=dict(model_name="coatformer_n"), teacher=dict(model_name="convnext_atto.d2_in1k"))

train_cfg = dict(max_iters=280, val_interval=140)
_base_.param_scheduler[1].end = 280
optim_wrapper = dict(optimizer=dict(lr=3e-3))
