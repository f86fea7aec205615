"""Runs a job, stores its result and raises its alerts, for the command line and the daemon."""

from dejarun.jobs.runner import ALREADY_RUNNING, Runner, open_history

__all__ = ["ALREADY_RUNNING", "Runner", "open_history"]
