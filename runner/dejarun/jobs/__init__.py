"""Run one job, store it and raise its alerts: the one path for the command line and the daemon."""

from dejarun.jobs.runner import ALREADY_RUNNING, Runner, open_history

__all__ = ["ALREADY_RUNNING", "Runner", "open_history"]
