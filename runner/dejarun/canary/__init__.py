"""Canaries: ask a third party for real, and compare the answer with its baseline."""
