"""The keys of each configuration file, as typed models."""
