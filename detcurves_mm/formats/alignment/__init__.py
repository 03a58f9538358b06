"""Alignment of detections with the images and classes of the ground truth."""
