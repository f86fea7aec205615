"""From results to incidents, and from incidents to the people who must know."""

from dejarun.alerts.delivery import Courier, Undelivered
from dejarun.alerts.desk import Desk

__all__ = ["Courier", "Desk", "Undelivered"]
