"""Telling drift from noise. Pure statistics; docs/drift.md gives the method."""

from dejarun.drift.detector import HISTORY, DriftVerdict, RunCounts, assess
from dejarun.drift.rates import pass_k, wilson

__all__ = ["HISTORY", "DriftVerdict", "RunCounts", "assess", "pass_k", "wilson"]
