"""Replay in pytest."""
