"""Analyses of results: diagnosis, fault detection, run comparison and ablation."""
