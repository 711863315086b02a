# For a CPU: small crops, and each of the teacher's answers is used several times.
_base_ = ["_base_/distill.py"]

model = dict(
    backbone=dict(model_name="coatformer_n"),
    teacher=dict(model_name="vit_small_patch14_dinov2.lvd142m", size=112),
    uses=4,
)

_base_.train_dataloader.dataset.pipeline[0].update(input_size=96)
_base_.val_dataloader.dataset.pipeline[0].update(input_size=96)
train_dataloader = dict(batch_size=32)
val_dataloader = dict(batch_size=32)

own_data_budget = dict(images=135_000, max_epochs=100)
optim_wrapper = dict(optimizer=dict(lr=3e-3), clip_grad=None)
auto_scale_lr = dict(base_batch_size=32)
