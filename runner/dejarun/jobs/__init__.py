"""Run one job, store it and raise its alerts: the one path for the command line and the daemon."""

from dejarun.alerts import Undelivered
from dejarun.jobs.retention import Pruned, suite_traces
from dejarun.jobs.runner import ALREADY_RUNNING, Runner, open_history

__all__ = ["ALREADY_RUNNING", "Pruned", "Runner", "Undelivered", "open_history", "suite_traces"]
