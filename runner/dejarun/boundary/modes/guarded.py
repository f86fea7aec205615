"""What the guard needs of a run that must have no effect on the world."""

from collections.abc import Callable
from typing import Any

from dejarun.boundary.core.run import Mode, Permits
from dejarun.boundary.tape.index import Tape
from dejarun.results import Finding


class GuardedMode(Mode):
    """A mode whose run has its effects outside tools stopped, if it holds writes."""

    def __init__(self, may: Permits, tape: Tape | None = None) -> None:
        super().__init__(may, tape)
        self.findings: list[Finding] = []
        self.notices: list[Finding] = []
        self.has_live_calls = may.ask_model
        # The guard, which is a layer above, sets these.
        self.sandbox: Any = None
        self.policy: Any = None
        self.before_model: Callable[[], None] | None = None

    def redacted(self, finding: Finding) -> Finding:
        return finding
