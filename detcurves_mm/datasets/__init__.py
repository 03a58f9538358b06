"""Datasets, samplers and transforms that mmdet configs can build."""
