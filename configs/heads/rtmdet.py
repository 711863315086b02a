_base_ = ["mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"]
custom_imports = dict(imports=["coatformer.openmmlab"])

model = dict(backbone=dict(_delete_=True, type="CoAtFormerBackbone", model_name="coatformer_t", out_indices=(1, 2, 3)))
auto_scale_lr = dict(base_batch_size=256)  # 8 × 32 images. The base config inherits 16, which mmengine ignores.
