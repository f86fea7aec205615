"""Hooks into agent frameworks: the tools that they run, and the memory that they keep."""
