"""Encodes Python values and exceptions as tagged JSON, and decodes them."""
