"""Python values and exceptions as tagged JSON, and back."""
