"""Telling drift from noise. This is pure statistics; docs/drift.md gives the method."""

from dejarun.drift.detector import HISTORY
from dejarun.drift.statistics import pass_k, wilson

__all__ = ["HISTORY", "pass_k", "wilson"]
