"""Hooks into HTTP clients."""
