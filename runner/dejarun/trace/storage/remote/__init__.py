"""Traces in object storage. Nothing here is imported unless traces are kept at a URL."""
