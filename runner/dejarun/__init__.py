"""Record agent runs at the tool boundary, and make them happen again."""

from dejarun.boundary.agents import agent
from dejarun.boundary.blocks import current_run, fail, mark, record, replay, tag
from dejarun.boundary.settings import configure
from dejarun.boundary.sources import now, rng, uuid4
from dejarun.boundary.tools import tool
from dejarun.errors import (
    ConfigError,
    DejarunError,
    Divergence,
    RecordedError,
    StaleTrace,
    TraceError,
)

__all__ = [
    "ConfigError",
    "DejarunError",
    "Divergence",
    "RecordedError",
    "StaleTrace",
    "TraceError",
    "agent",
    "configure",
    "current_run",
    "fail",
    "mark",
    "now",
    "record",
    "replay",
    "rng",
    "tag",
    "tool",
    "uuid4",
]
