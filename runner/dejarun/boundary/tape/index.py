"""The index that finds a request's recorded call, and tracks which calls have been used."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from dejarun import providers
from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.core.settings import settings
from dejarun.boundary.tape import http
from dejarun.boundary.tape.bindings import Bindings
from dejarun.boundary.tape.serve import Pacer, ran_in_parallel
from dejarun.common.paths import JsonPath, without
from dejarun.trace.codec.values import canonical
from dejarun.trace.events import Call, Trace, is_incidental, is_mcp_upkeep
from dejarun.trace.upgrade import is_left_out

Group = tuple[int, str, str]  # parent, kind and name, but no HTTP name, as it may hold a secret

_to_json = msgspec.json.Encoder().encode


def _group(parent: int, call: Call | OpenCall) -> Group:
    if call.kind == "http":
        return parent, "http", "model" if call.effect == "model" else ""
    return parent, call.kind, call.name


def _is_plain_http(call: Call | OpenCall) -> bool:
    return call.kind == "http" and call.effect != "model"


def _is_unordered(call: Call) -> bool:
    """Whether a call may move across a write. Sessions on several threads connect in any order."""
    return call.kind == "value" or is_mcp_upkeep(call.kind, call.name)


class Calls(list[Call]):
    """Recorded calls, in their order."""

    skipped = 0  # how many calls at the start of the list are known to be used
    _telling: dict[str, set[str]] | None = None

    def nearest(self, headers: dict[str, Any]) -> "Calls":
        """Narrow these equal requests to those whose headers best match the redacted `headers`."""
        if self._telling is None:
            self._telling, self._nearest = http.telling_values(self), {frozenset[Any](): self}
        given = ((name, str(headers.get(name))) for name in self._telling)
        known = frozenset((name, value) for name, value in given if value in self._telling[name])
        if known not in self._nearest:
            sent = map(http.headers_of, self)
            shared = [sum(str(each.get(name)) == value for name, value in known) for each in sent]
            most = max(shared)
            self._nearest[known] = Calls(c for c, n in zip(self, shared, strict=True) if n == most)
        return self._nearest[known]


class Tape:
    """A trace's calls, and which of them a run has used."""

    def __init__(
        self, trace: Trace, bindings: Bindings, ignore_request: Callable[[], tuple[JsonPath, ...]]
    ) -> None:
        self.trace, self.bindings, self._ignore_request = trace, bindings, ignore_request
        self.pacer: Pacer | None = None  # set where calls must end in their recorded order
        self._arguments: dict[str, frozenset[str]] = {}
        self.used: set[int] = set()
        self.children: dict[int, Calls] = defaultdict(Calls)
        self._groups: dict[Group, Calls] = defaultdict(Calls)
        self._indexes: dict[tuple[Any, ...], dict[bytes, Calls]] = {}
        self._departed: set[Group] = set()  # groups where a request was not the next recorded one
        calls = [call for call in trace.calls if not is_left_out(call, settings.ignore_http)]
        self.origins = http.Origins(calls)
        self._writes = msgspec.structs.replace(trace, calls=calls).writes()
        self._writes_in: dict[int, Calls] = defaultdict(Calls)
        for call in calls:
            if not is_incidental(call):
                self.children[call.parent].append(call)
            self._groups[_group(call.parent, call)].append(call)
            if call.n in self._writes:
                self._writes_in[call.parent].append(call)

    def arguments_of(self, tool: str) -> frozenset[str]:
        """The names of the arguments that the tool's recorded calls hold."""
        if tool not in self._arguments:
            named = (c.args for c in self.trace.calls if c.name == tool and type(c.args) is dict)
            self._arguments[tool] = frozenset().union(*named)
        return self._arguments[tool]

    def is_write(self, recorded: Call) -> bool:
        return recorded.n in self._writes

    def inside(self, recorded: Call) -> list[Call]:
        """The calls that were made in a call's body, at any depth."""
        found = [recorded]
        for call in found:
            found += self.children.get(call.n, ())
        return sorted(found[1:], key=lambda call: call.n)

    def comparable(self, call: Call | OpenCall, args: Any, *, any_prompt: bool = False) -> Any:
        """The part of a call's arguments that has to be equal."""
        if _is_plain_http(call):
            args = args | {"url": self.origins.as_recorded(args["url"])}
            return http.comparable(args, http.headers_of(call), self._ignore_request())
        if call.effect != "model":
            return args
        body = providers.normalise_request(args.get("body") if call.kind == "http" else args)
        for path in self._ignore_request():
            body = without(body, path)
        body = providers.without_prompt(body) if any_prompt else body
        return args | {"body": body} if call.kind == "http" else body

    def namesakes(self, request: OpenCall, parent: int = 0) -> Calls:
        return self._groups[self._group_of(request, parent)]

    def _group_of(self, request: OpenCall, parent: int) -> Group:
        group, tool, instance = _group(parent, request), request.tool, request.instance
        if not (instance or (tool and len(declarations.tools.get(tool.name, ())) > 1)):
            return group
        own = parent, f"{tool and tool.target} {instance and instance.code}", request.name
        if own not in self._groups:
            alike = self._groups.get(group, ())
            named = [call for call in alike if not (tool and tool.is_namesake(call.target))]
            codes = {call.instance for call in named}
            others = {code for code in codes if instance and instance.rival_for(code)}
            self._groups[own] = Calls(call for call in named if call.instance not in others)
        return own

    def next_if_identical(self, request: OpenCall, parent: int) -> Call | None:
        """The next recorded call of this name, if the request is the same byte for byte.

        This is the fast path: an unchanged agent always asks for that call, and needs no index.
        """
        group = self._group_of(request, parent)
        if request.problem or group in self._departed or _is_plain_http(request):
            return None
        recorded = self.first_unused(self._groups[group])
        if recorded and _to_json(_in_order_sent(recorded, request)) == request.args:
            self.bindings.saw(request.args)
            return recorded
        self._departed.add(group)
        return None

    def equal_calls(self, request: OpenCall, parent: int = 0, *, any_prompt: bool = False) -> Calls:
        """All the recorded calls that asked the same, used or not, in recorded order."""
        found = self._equal_calls(request, parent, any_prompt)
        if not _is_plain_http(request):
            return found
        found = found or self._at_another_origin(request, parent)
        if len(found) < 2:
            return found
        return found.nearest(self.bindings.redactor.headers(request.headers or ()))

    def _at_another_origin(self, request: OpenCall, parent: int) -> Calls:
        origin = http.origin_of(request.url or "")
        for recorded in self.origins.candidates(origin):
            self.origins.moved[origin] = recorded
            if found := self._equal_calls(request, parent, False):
                return found
            del self.origins.moved[origin]
        return Calls()

    def _equal_calls(self, request: OpenCall, parent: int, any_prompt: bool) -> Calls:
        index = self._index(request, parent, any_prompt)
        if not index or request.problem:
            return Calls()
        for spell in (bytes, self.bindings.redactor.json):  # as it is, and then redacted
            args = msgspec.json.decode(spell(request.args))
            key = canonical(self.comparable(request, args, any_prompt=any_prompt))
            if found := index.get(key):
                self.bindings.saw(key)
                return found
        for recorded, calls in index.items():
            if self.first_unused(calls) and self.bindings.unify(recorded, key, nested=parent > 0):
                return calls
        return Calls()

    def _index(self, request: OpenCall, parent: int, any_prompt: bool) -> dict[bytes, Calls]:
        group = self._group_of(request, parent)
        is_request = request.effect == "model" or request.kind == "http"
        name = (group, any_prompt, self._ignore_request()) if is_request else group
        index = self._indexes.get(name)
        if index is None:
            index = self._indexes[name] = {}
            for call in self._groups.get(group, ()):
                key = canonical(self.comparable(call, call.args, any_prompt=any_prompt))
                index.setdefault(key, Calls()).append(call)
        return index

    def first_unused(self, calls: Calls) -> Call | None:
        while calls.skipped < len(calls):
            if calls[calls.skipped].n not in self.used:
                return calls[calls.skipped]
            calls.skipped += 1
        return None

    def use(self, recorded: Call, *, with_inside: bool = True) -> None:
        self.used.add(recorded.n)
        if with_inside and recorded.n in self.children:
            self.used.update(call.n for call in self.inside(recorded))

    def excuse(self, name: str) -> None:
        """Count the recorded HTTP calls of this name as used, so that they need not be made."""
        for (_, kind, _), calls in self._groups.items():
            if kind == "http":
                self.used.update(call.n for call in calls if call.name == name)

    def unused(self, parent: int = 0) -> list[Call]:
        return [call for call in self.children.get(parent, ()) if call.n not in self.used]

    def overtaken(self, recorded: Call) -> Iterator[Call]:
        """Yield the unused calls that must come before this one, as one of the two is a write."""
        if not self._writes or _is_unordered(recorded):
            return
        earlier = self.children if recorded.n in self._writes else self._writes_in
        calls = earlier.get(recorded.parent, Calls())
        self.first_unused(calls)
        for at in range(calls.skipped, len(calls)):
            call = calls[at]
            if call.n >= recorded.n:
                return
            if (
                call.n not in self.used
                and not _is_unordered(call)
                and not ran_in_parallel(call, recorded)
            ):
                yield call


def _in_order_sent(recorded: Call, request: OpenCall) -> Any:
    """Order a recorded body's keys as the request does, since loading puts the messages last."""
    if not request.body_keys or not isinstance(body := recorded.args.get("body"), dict):
        return recorded.args
    return recorded.args | {"body": {k: body[k] for k in request.body_keys if k in body} | body}
