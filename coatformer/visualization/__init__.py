"""Labels, boxes and masks drawn on images."""
