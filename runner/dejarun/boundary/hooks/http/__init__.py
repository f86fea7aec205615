"""Hooks into HTTP clients."""

from contextvars import ContextVar

# Set while HTTP only carries calls that are recorded higher up.
IS_CARRIER: ContextVar[bool] = ContextVar("dejarun_is_carrier", default=False)
