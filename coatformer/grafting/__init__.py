"""Initializing a CoAtFormer by regression on a trained ConvNeXt, the donor. docs/grafting.md describes the method."""

from .network import can_graft, graft

__all__ = ["can_graft", "graft"]
