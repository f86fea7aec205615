"""Fetching a URL politely, within a deadline."""
