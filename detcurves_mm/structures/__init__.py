"""Data structures for ground truth and detections."""
