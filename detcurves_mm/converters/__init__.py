"""Converters from darknet and YOLOv5 model files."""
