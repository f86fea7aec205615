"""Comparing two models, settings or commits on the cases of one eval."""
