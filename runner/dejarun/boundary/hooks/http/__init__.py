"""Hooks into HTTP clients."""

from contextvars import ContextVar

# This is true while requests go unrecorded, as when they only carry MCP calls that are recorded.
IS_CARRIER: ContextVar[bool] = ContextVar("dejarun_is_carrier", default=False)
