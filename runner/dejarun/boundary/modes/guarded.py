"""What the guard needs of a run that must have no effect on the world."""

from collections.abc import Sequence
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.core.run import Mode, Permits
from dejarun.boundary.tape.index import Tape
from dejarun.results import Finding


class GuardedMode(Mode):
    """A mode whose run has its effects outside tools blocked or reported, if it holds writes."""

    def __init__(self, may: Permits, tape: Tape | None = None) -> None:
        super().__init__(may, tape)
        self.findings: list[Finding] = []
        self.notices: list[Finding] = []
        self.allow_commands: Sequence[str] = ()
        self.sandbox_paths: Sequence[str] = ()
        self.policy: Any = None  # the guard's own, for a run in the user's process
        self.has_live_calls = may.ask_model

    def redacted(self, finding: Finding) -> Finding:
        return finding


def is_live(scope: Scope | None) -> bool:
    """Whether the running code is meant to reach the world."""
    return bool(scope and (scope.run.may.write or (scope.parent and scope.parent.is_live)))
