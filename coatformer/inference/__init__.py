"""Prediction with a stored model, on images, directories and videos."""
