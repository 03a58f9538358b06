"""Compiled fast paths for parsing JSON records and floating-point numbers."""
