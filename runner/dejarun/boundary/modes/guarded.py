"""What the guard needs of a run that must have no effect on the world."""

import logging
from collections.abc import Sequence
from typing import Any

from dejarun.boundary.core.messages import Decision
from dejarun.boundary.core.run import OpenCall, Run, Scope
from dejarun.results import Finding

_MOST_NOTICES = 10


class GuardedRun(Run):
    """A run whose effects outside any tool are blocked or reported, if it holds writes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.findings: list[Finding] = []
        self.notices: list[Finding] = []
        self.allow_commands: Sequence[str] = ()
        self.model_has_answered = False
        self.tool_loops: set[int] = set()  # live model tools whose body has asked a model itself
        self.programs: list[str] = []  # started outside any live call
        self.databases: dict[str, tuple[object, str]] = {}  # SQLite files: state and place at first
        self.ran_a_tool = False
        self.live_urls: set[str] = set()
        self._noticed: set[str] = set()

    def _decided(self, call: OpenCall, answer: Decision) -> None:
        super()._decided(call, answer)
        request = call.request
        # From the request on, since a stream is acted on before its call has ended.
        if request.effect == "model":
            self.model_has_answered = True
            if call.parent and call.parent.request.effect == "model":
                self.tool_loops.add(call.parent.n)
        if answer.source == "live" and request.kind == "http":
            self.live_urls.add(request.url or "")
        elif answer.source == "live" and request.kind in ("tool", "mcp"):
            self.ran_a_tool = True

    def notice(self, subject: str, finding: Finding) -> None:
        """Once for each file, address or program."""
        if subject not in self._noticed and len(self._noticed) < _MOST_NOTICES:
            self._noticed.add(subject)
            self.notices.append(self.redacted(finding))

    def log_effects(self) -> None:
        """For a block in the user's own code, which has no result to hold them."""
        for each in self.notices:
            if each.code == "unrecorded_effect":
                logging.getLogger("dejarun").warning("unrecorded_effect: %s", each.describe())

    def redacted(self, finding: Finding) -> Finding:
        return finding

    def was_recorded(self, error: str) -> bool:
        """Whether an error with this text comes from the trace, and not from today's world."""
        return False


def is_live(scope: Scope | None) -> bool:
    """Whether the running code is meant to reach the world."""
    return bool(scope and (not scope.run.holds_writes or (scope.parent and scope.parent.is_live)))
