"""From results to incidents, and from incidents to the people who must know."""

from dejarun.alerts.incidents import Desk
from dejarun.alerts.outbox import Courier, Undelivered

__all__ = ["Courier", "Desk", "Undelivered"]
