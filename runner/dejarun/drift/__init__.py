"""Telling drift from noise. Pure statistics; docs/drift.md gives the method."""

from dejarun.drift.detector import HISTORY, Run, Verdict, assess
from dejarun.drift.rates import pass_k, wilson

__all__ = ["HISTORY", "Run", "Verdict", "assess", "pass_k", "wilson"]
