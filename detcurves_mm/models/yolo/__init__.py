"""Ported darknet and YOLOv5 models: network, resizing and post-processing."""
