"""The evaluation engine: matching, curves and metrics. It imports neither mmengine nor mmdet."""
