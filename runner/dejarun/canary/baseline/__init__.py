"""Baselines: their file, how they are learned, and the comparison with them."""
