"""Semantic segmentation, with any of MMSegmentation's heads."""
