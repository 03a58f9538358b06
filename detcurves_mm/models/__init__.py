"""Models that mmdet configs can build."""
