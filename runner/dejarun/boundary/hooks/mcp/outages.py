"""The connection failures of MCP transports, as calls.

They are raised by the client's `async with`, not by a request, so each is a call of its own. It is
made only when it happens, so a replay has to look for it.
"""

from collections import Counter
from collections.abc import Callable
from weakref import WeakKeyDictionary

from dejarun.boundary.core.call import OpenCall, Scope
from dejarun.boundary.core.run import Run
from dejarun.boundary.hooks.mcp import calls
from dejarun.boundary.tape import serve
from dejarun.trace.events import Call

_sessions: WeakKeyDictionary[Run, Counter[tuple[int, str]]] = WeakKeyDictionary()


class Outages:
    """The connection failures of one transport."""

    def __init__(self, scope: Scope, address: str) -> None:
        self._scope, self._address = scope, address
        place = (scope.parent.n if scope.parent else 0, address)
        with scope.run.lock:
            counts = _sessions.setdefault(scope.run, Counter())
            counts[place] += 1
            self._session = counts[place]
        self._due: OpenCall | None = None

    def record(self, error: BaseException, given: BaseException | None, *, was_open: bool) -> None:
        """`given` came from the agent's block, and was only passing through the transport."""
        passing = _leaves(given) if given else []
        own = [e for e in _leaves(error) if isinstance(e, Exception) and e not in passing]
        run = self._scope.run
        if own and run.may.go_live and not run.closed:
            call = run.begin_call(self._request(was_open), self._scope)
            call.raised(own[0] if len(own) == 1 else ExceptionGroup("the transport failed", own))

    def replay_failure_to_open(self) -> None:
        if self._recorded(request := self._request(was_open=False)):
            serve.result(self._scope.run.begin_call(request, self._scope))

    def when_lost(self, wake: Callable[[], object]) -> None:
        """Calls `wake` once the agent is waiting in the call that the failure cancelled."""
        run, request = self._scope.run, self._request(was_open=True)
        if run.tape and (failure := self._recorded(request)):
            self._due = request
            before = [c for c in run.tape.children[failure.parent] if c.n < failure.n]
            if cancelled := [c for c in before if c.error and c.error.type == "CancelledError"]:
                serve.on_waiting(run, cancelled[-1], wake)

    def replay_loss(self) -> None:
        request, self._due = self._due, None
        if request:
            serve.result(self._scope.run.begin_call(request, self._scope))

    def _request(self, was_open: bool) -> OpenCall:
        return calls.failing(self._address, self._session, was_open=was_open)

    def _recorded(self, request: OpenCall) -> Call | None:
        run, parent = self._scope.run, self._scope.parent
        enclosing = parent.answer.recorded if parent and parent.answer else None
        if not run.tape or (parent and not enclosing):
            return None
        with run.lock:
            return next(iter(run.tape.equal_calls(request, enclosing.n if enclosing else 0)), None)


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in _leaves(member)]
    return [error]
