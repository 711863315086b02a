"""Distillation from teachers, on images that need no labels. The result is a backbone or a classifier."""
