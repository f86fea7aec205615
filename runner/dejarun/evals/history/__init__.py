"""Comparing a run of an eval with its earlier ones."""
