"""Record agent runs at the tool boundary, and make them happen again."""

from dejarun.boundary.api.blocks import (
    current_run,
    fail,
    mark,
    now,
    record,
    replay,
    rng,
    tag,
    uuid4,
)
from dejarun.boundary.api.decorators import agent, tool
from dejarun.boundary.api.memory import memory
from dejarun.boundary.core.settings import configure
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
    "memory",
    "now",
    "record",
    "replay",
    "rng",
    "tag",
    "tool",
    "uuid4",
]
