"""What answers a trial's call when its own trace cannot: a fake, a borrowed read, or `on_miss`."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import Any, Literal, NoReturn

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.boundary.core.call import Decision, OpenCall
from dejarun.boundary.core.run import SCOPE
from dejarun.common.text import composed
from dejarun.redaction.redactor import Redactor
from dejarun.trace.codec import decoding
from dejarun.trace.codec.values import canonical
from dejarun.trace.events import Call

MissPolicy = Literal["inconclusive", "fail", "live"]
OnMiss = MissPolicy | Mapping[str, MissPolicy]
ReadKey = tuple[str, str, bytes]


class Fallbacks(Struct, omit_defaults=True):
    """A suite's `borrow` and `fakes` for one case, as a worker needs them."""

    borrowable: str = ""  # a JSON list of calls, kept as text so that a worker parses it once
    fakes: str | None = None


def names_tool(patterns: Iterable[str], tool: str) -> bool:
    """Whether a pattern fits a tool's name. "server/tool" is also matched as plain "tool"."""
    names = [tool] if " " in tool else [tool, tool.rpartition("/")[2]]
    return any(fnmatchcase(composed(name), composed(each)) for name in names for each in patterns)


def policy_for(on_miss: OnMiss, tool: str | None) -> MissPolicy:
    """Pick the policy for a missed call: by the tool's exact name, or else the first glob."""
    if isinstance(on_miss, str):
        return on_miss
    fitting = (policy for pattern, policy in on_miss.items() if names_tool([pattern], tool or ""))
    return on_miss.get(tool or "") or next(fitting, "inconclusive")


def read_key(call: Call) -> ReadKey:
    return call.kind, call.name, canonical(call.args)


def borrowed_read(fallbacks: Fallbacks, request: OpenCall, redactor: Redactor) -> Call | None:
    """Find the same call in another trace, and renumber its stand-ins to avoid the trial's."""
    if not fallbacks.borrowable or request.problem:
        return None
    key = request.kind, request.name, canonical(request.tree())
    for found in _index(fallbacks.borrowable).get(key, ()):
        if request.instance and request.instance.rival_for(found.instance):
            continue
        if request.tool is None or request.tool.hash == found.schema:
            result, sets = redactor.adopt([found.result, found.sets], found.borrowed or "")
            return replace(found, result=result, sets=sets)
    return None


@lru_cache(maxsize=8)
def _index(borrowable: str) -> dict[ReadKey, list[Call]]:
    index: dict[ReadKey, list[Call]] = {}
    for call in msgspec.json.decode(borrowable, type=list[Call]):
        index.setdefault(read_key(call), []).append(call)
    return index


# These exceptions mean a bug in a fake. Any other is taken as the tool's answer.
_BUGS = (AssertionError, AttributeError, ImportError, NameError, TypeError)


class Fakes:
    """One trial's fakes. A bug in one is passed to `broken`, which ends the trial."""

    def __init__(self, target: object, broken: Callable[[str], NoReturn]) -> None:
        self._target, self._broken = target, broken
        self._unshown: list[tuple[OpenCall, Call]] = []
        self._calls: set[int] = set()

    def note_served(self, request: OpenCall, recorded: Call) -> None:
        """Note a call that the trace answered, to show it to the fakes before their next call."""
        if request.kind in ("tool", "mcp") and request.effect != "model":
            self._unshown.append((request, recorded))

    def has_made(self, call: OpenCall) -> bool:
        return bool(call.parent and (call.parent.n in self._calls or self.has_made(call.parent)))

    def answer(self, call: OpenCall) -> Decision | None:
        if (method := self._method(call)) is None:
            return None
        self._calls.add(call.n)
        return Decision("stub", stub=partial(self._run, call, method))

    def _method(self, request: OpenCall) -> Callable[[], Any] | None:
        """The fake's method for a call, bound to the arguments that it takes, or None."""
        name = _name(request)
        is_tool = request.kind in ("tool", "mcp") and not name.startswith(("_", "("))
        method = getattr(self._target, name.replace("-", "_"), None) if is_tool else None
        if not callable(method):
            return None
        given, parameters = _arguments(request), inspect.signature(method).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return partial(method, **{k: v for k, v in given.items() if takes_any or k in parameters})

    def _run(self, call: OpenCall, method: Callable[[], Any]) -> Any:
        with self._inside(call):
            earlier = [each for each in self._show() if inspect.isawaitable(each)]
            if earlier or inspect.iscoroutinefunction(method):
                return self._run_async(call, earlier, method)
            value = method()
            return iter(list(value)) if inspect.isgenerator(value) else value

    async def _run_async(
        self, call: OpenCall, earlier: list[Awaitable[Any]], method: Callable[[], Any]
    ) -> Any:
        with self._inside(call):
            for each in earlier:
                with _as_recorded():
                    await each
            value = method()
            return await value if inspect.isawaitable(value) else value

    def _show(self) -> Iterator[Any]:
        """Show the fakes the calls that the trace has answered.

        It uses their `served` method if there is one, and otherwise makes each call again.
        """
        served, self._unshown = self._unshown, []
        for request, recorded in served:
            if hasattr(type(self._target), "served"):
                result = decoding.decode(recorded.result, recorded.classes)
                yield self._target.served(_name(request), _arguments(request), result)  # type: ignore[attr-defined]
            elif not recorded.error and (method := self._method(request)):
                with _as_recorded():
                    yield method()

    @contextmanager
    def _inside(self, call: OpenCall) -> Iterator[None]:
        """Run a fake in the scope of the call that it answers.

        What the fake calls is then a child of that call, and not a turn.
        """
        token = SCOPE.set(call.scope)
        try:
            yield
        except _BUGS as error:
            self._broken(f"the fake of {call.name} raised {type(error).__name__}: {error}")
        finally:
            SCOPE.reset(token)


@contextmanager
def _as_recorded() -> Iterator[None]:
    """Ignore a fake's error on a call whose recorded answer the agent already has."""
    try:
        yield
    except _BUGS:
        raise
    except Exception:
        return


def _name(request: OpenCall) -> str:
    return request.name.rpartition("/")[2]


def _arguments(request: OpenCall) -> dict[str, Any]:
    signature = request.tool.signature if request.tool else None
    hints = list(signature.annotations.values()) if signature else None
    given = decoding.decode(request.tree(), None, hints)
    if not isinstance(given, dict):
        return {}
    extra: dict[str, Any] = given.pop(signature.double_star, {}) if signature else {}
    return given | extra
