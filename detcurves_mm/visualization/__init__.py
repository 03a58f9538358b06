"""Plots, charts and image overlays."""
