"""A trace arranged for a person to read."""
