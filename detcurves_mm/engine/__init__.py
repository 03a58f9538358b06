"""The metric and its integration with mmengine. This package imports neither mmcv nor mmdet."""
