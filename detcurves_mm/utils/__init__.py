"""General utilities that contain no detection logic."""
