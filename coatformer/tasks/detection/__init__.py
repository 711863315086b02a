"""Object detection and instance segmentation, with any of MMDetection's heads."""
