"""Readers and writers of annotation and result files."""
