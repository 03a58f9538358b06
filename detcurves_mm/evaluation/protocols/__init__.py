"""Evaluation protocols. Each module registers the protocols of one benchmark family."""
