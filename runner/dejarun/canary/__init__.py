"""Canaries send real requests to a third party, and compare each answer with its baseline."""
