"""Turns the traces that other tools export into ordinary ones."""
