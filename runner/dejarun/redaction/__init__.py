"""Finds secrets and personal data, and replaces them with stand-ins."""
