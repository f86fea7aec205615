"""Expectations: what a run did, and whether that is what a case asks of it."""

from dejarun.expect.assessment import Assessment, assess
from dejarun.expect.observation import HowEnded, Observation, ObservedCall, observe
from dejarun.expect.spelling import vocabulary

__all__ = [
    "Assessment",
    "HowEnded",
    "Observation",
    "ObservedCall",
    "assess",
    "observe",
    "vocabulary",
]
