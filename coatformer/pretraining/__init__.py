"""Distillation in plain PyTorch: teachers, the loss, and a training loop that keeps its images on the device."""
