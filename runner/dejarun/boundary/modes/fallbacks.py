"""What answers a trial's call when its own trace cannot: a borrowed read, or `on_miss`."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.boundary.core.call import OpenCall
from dejarun.redaction.redactor import Redactor
from dejarun.text import composed
from dejarun.trace.codec.values import canonical
from dejarun.trace.events import Call

MissPolicy = Literal["inconclusive", "fail", "live"]
OnMiss = MissPolicy | Mapping[str, MissPolicy]
ReadKey = tuple[str, str, bytes]


class Fallbacks(Struct, omit_defaults=True):
    """A suite's `borrow` and `fakes` for one case, as a worker needs them."""

    borrowable: str = ""  # a JSON list of calls: text, so that a worker parses it once
    fakes: str | None = None


def names_tool(patterns: Iterable[str], tool: str) -> bool:
    """An MCP call, "server/tool", answers to its tool's name as well."""
    names = [tool] if " " in tool else [tool, tool.rpartition("/")[2]]
    return any(fnmatchcase(composed(name), composed(each)) for name in names for each in patterns)


def policy_for(on_miss: OnMiss, tool: str | None) -> MissPolicy:
    """A tool's own name counts first, and then the first glob that fits."""
    if isinstance(on_miss, str):
        return on_miss
    fitting = (policy for pattern, policy in on_miss.items() if names_tool([pattern], tool or ""))
    return on_miss.get(tool or "") or next(fitting, "inconclusive")


def read_key(call: Call) -> ReadKey:
    return call.kind, call.name, canonical(call.args)


def borrowed_read(fallbacks: Fallbacks, request: OpenCall, redactor: Redactor) -> Call | None:
    """The same call in another trace, with its stand-ins renumbered to differ from the trial's."""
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
