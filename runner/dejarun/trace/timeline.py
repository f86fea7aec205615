"""A trace as steps that a person can read, and two traces side by side.

Text here comes from the trace: escape it for the terminal or the page.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from hashlib import sha256
from itertools import combinations, groupby
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from dejarun.common.diff import Change, brief, changes
from dejarun.common.text import shorten
from dejarun.providers import VOLATILE, Reply, last_user_text, split_request
from dejarun.providers.wire import obj, parse, string
from dejarun.trace.codec.values import MAX_ITEMS, canonical, is_shallow
from dejarun.trace.events import Begin, Call, Effect, Raised, Trace
from dejarun.trace.plain import plain
from dejarun.trace.sizes import holds_over
from dejarun.trace.turns import reply_to

StepKind = Literal["input", "model", "tool", "http", "mcp", "value", "agent", "memory", "outcome"]

_WIDTH = 400
CONVERSATION = ("messages", "input", "contents", "prompt")
# The fields of a request that are not settings: its conversation, its tools and its links.
_NOT_SETTINGS = (
    *CONVERSATION,
    "tools",
    "functions",
    "toolConfig",
    "previous_response_id",
    *VOLATILE,
)
_PARTS = {"model", "system", "user", "descriptions", "tools", "settings"}
_SOURCES = {"recorded": "from the recording", "stub": "stub", "blocked": "blocked"}


class Step(Struct):
    """The input, one call, or the outcome."""

    kind: StepKind
    title: str  # the agent, tool, endpoint or model; for the outcome, how the run ended
    sent: str = ""  # one line: the arguments, or the user's new message
    got: str = ""  # one line: the result, the model's answer, or the exception
    args: Any = None  # in full, as plain JSON
    result: Any = None
    n: int | None = None  # the call's number, as `traces mark --call` takes it
    turn: int = 0
    depth: int = 0  # how many calls it is nested in
    effect: Effect | None = None
    ms: float | None = None
    failed: bool = False
    notes: list[str] = []
    marks: list[str] = []  # why someone marked the run as failed here


class Pair(Struct, frozen=True):
    """A step of one run, beside its counterpart in the other if it has one."""

    state: Literal["same", "changed", "removed", "added"]
    left: Step | None
    right: Step | None
    changes: list[Change] = []  # paths start with "args" or "result"


def timeline(trace: Trace, like: Trace | None = None) -> list[Step]:
    """The input, every call in reading order, and the outcome."""
    steps = []
    if trace.input:
        arguments = plain(trace.input.arguments)
        steps.append(Step("input", trace.input.agent, _arguments(arguments), args=arguments))
    depths: dict[int, int] = {}
    told: dict[str, Any] = {}
    messages: dict[int, Any] = {}
    begun: list[Call | Begin] = [*trace.calls, *trace.unfinished]
    for call in sorted(begun, key=lambda call: call.n):
        if isinstance(call, Begin):
            step = _unfinished(call, steps[-1].turn if steps else 0)
        else:
            step = _call(call, trace, told, messages)
            step.depth = depths[call.n] = depths.get(call.parent, -1) + 1
        step.marks = [mark.reason for mark in trace.marks if mark.call == call.n]
        steps.append(step)
    by_number = {step.n: step for step in steps}
    # The input and the unfinished calls keep their places.
    ordered = (by_number[n] for n in _reading_order(trace, like))
    return [*(next(ordered) if step.n in depths else step for step in steps), _outcome(trace)]


def align(left: Trace, right: Trace) -> list[Pair]:
    """Pair the steps of two traces, in order.

    Equal steps pair first, then those of one name in the same turn, then those of one name.
    """
    before, after = timeline(left), timeline(right, like=left)
    pairs = _pairs(before, after, [_content, lambda step: (_name(step), step.turn), _name])
    return list(_compared_in_full(pairs))


def _compared_in_full(pairs: Iterator[Pair]) -> Iterator[Pair]:
    """Compare paired model steps by everything that each model had been told so far.

    A step holds only what is new, and one run may have said in an earlier turn what the other says
    in this one.
    """
    told: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    for pair in pairs:
        steps = pair.left, pair.right
        turns = [step for step in steps if step and step.kind == "model" and _is_new_parts(step)]
        for step, known in zip(steps, told, strict=True):
            known.update(step.args if step and step in turns else {})
        if len(turns) == 2 and turns[0].args.keys() != turns[1].args.keys():
            keys = turns[0].args.keys() | turns[1].args.keys()
            one, other = (
                replace(step, args={key: known[key] for key in known if key in keys})
                for step, known in zip(turns, told, strict=True)
            )
            pair = _paired(one, other)
        yield pair


def _is_new_parts(step: Step) -> bool:
    return isinstance(step.args, dict) and step.args.keys() <= _PARTS


def _paired(one: Step, other: Step) -> Pair:
    found = list(changes(_compared(one), _compared(other)))
    return Pair("changed" if found else "same", one, other, found)


def _pairs(
    left: list[Step], right: list[Step], keys: list[Callable[[Step], Any]]
) -> Iterator[Pair]:
    if not keys:
        yield from (Pair("removed", step, None) for step in left)
        yield from (Pair("added", None, step) for step in right)
        return
    key, *looser = keys
    matcher = SequenceMatcher(None, [*map(key, left)], [*map(key, right)], autojunk=False)
    for verb, a, a_end, b, b_end in matcher.get_opcodes():
        if verb != "equal":
            yield from _pairs(left[a:a_end], right[b:b_end], looser)
            continue
        for one, other in zip(left[a:a_end], right[b:b_end], strict=True):
            yield Pair("same", one, other) if key is _content else _paired(one, other)


def _compared(step: Step) -> dict[str, Any]:
    return {"args": step.args, "result": step.result}


def _content(step: Step) -> tuple[Any, bytes]:
    # Not with msgspec: what was parsed from a body may hold lone surrogates and NaN.
    return _name(step), sha256(json.dumps(_compared(step), sort_keys=True).encode()).digest()


def _name(step: Step) -> tuple[str, str]:
    return step.kind, "" if step.kind in ("input", "model", "outcome") else step.title


def _call(call: Call, trace: Trace, told: dict[str, Any], messages: dict[int, Any]) -> Step:
    kind: StepKind = "model" if call.effect == "model" else call.kind
    step = Step(kind, call.name, n=call.n, turn=call.turn, effect=call.effect, ms=call.ms)
    step.args = _plain_request(call.args, messages) if kind == "model" else plain(call.args)
    step.result = plain(call.result)
    if kind == "memory":  # its result is the whole conversation, which the turns show
        step.sent, step.got = _arguments(step.args), "loaded" if step.result else "nothing stored"
    elif call.kind != "http":
        step.sent, step.got = _arguments(step.args), _value(step.result, call.stream)
    elif kind == "model":
        _read_turn(step, reply_to(call, trace), told)
    else:
        _read_exchange(step)
    if call.error:
        _raised(step, call.error)
    elif call.source == "blocked":
        step.got = "not run"
    step.failed |= call.source == "blocked"
    step.notes = _notes(call)
    if call.error and (call.error.type, call.error.message) == ("StopRun", "turns_done"):
        step.got, step.failed, step.notes = "not asked, as the case's turns were done", False, []
    return step


def _plain_request(tree: Any, messages: dict[int, Any], levels: int = 3) -> Any:
    """A model request as plain JSON. Requests share messages, so each is converted only once."""
    if levels and isinstance(tree, list):
        return [_plain_request(item, messages, 0) for item in tree]
    if levels and isinstance(tree, dict) and not any(key.startswith("$") for key in tree):
        return {key: _plain_request(item, messages, levels - 1) for key, item in tree.items()}
    if id(tree) not in messages:
        messages[id(tree)] = plain(tree)
    return messages[id(tree)]


def _read_turn(step: Step, reply: Reply, told: dict[str, Any]) -> None:
    """Fill in a model's step, with only what is new since the last request."""
    request, response = obj(step.args), obj(step.result)
    parts = split_request(string(request.get("url")), request.get("body"))
    now = {
        "model": parts.model or "",
        "system": parts.system,
        "user": last_user_text(request.get("body")),
        "descriptions": parts.descriptions,
        "tools": parts.tools,
        "settings": {k: v for k, v in obj(parts.rest).items() if k not in _NOT_SETTINGS},
    }
    step.args = {key: part for key, part in now.items() if (part or "") != (told.get(key) or "")}
    told.update(now)
    step.title = reply.model or parts.model or step.title
    step.sent = _line(step.args.get("user", ""))
    if _is_error(response) or reply.error:
        step.failed = True
        step.result = {"status": response.get("status"), "error": reply.error}
        step.got = _line(f"HTTP {response.get('status')} {reply.error or ''}")
        return
    calls = [
        ask if is_shallow(ask.arguments) else replace(ask, arguments=json.dumps(ask.arguments))
        for ask in reply.tool_calls
    ]
    asked = [{"tool": ask.name, "args": ask.arguments} for ask in calls]
    step.result = {"text": reply.text, "calls": asked}
    asks = [f"asks for {ask.name}({_arguments(ask.arguments)})" for ask in calls]
    step.got = _line("; ".join(filter(None, [shorten(reply.text, _WIDTH), *asks])), 2 * _WIDTH)


def _read_exchange(step: Step) -> None:
    """Fill in an HTTP call's step, without headers: their dates and ids differ in every run."""
    request, response = obj(step.args), obj(step.result)
    query = string(request.get("url")).partition("?")[2]
    sent = "" if request.get("body") in (None, "") else brief(request["body"], _WIDTH)
    step.sent = _line(f"{query and '?'}{query} {sent}")
    if response:
        body = response.get("body")
        step.result = {"status": response.get("status"), "body": _parsed(body)}
        step.got = _line(f"HTTP {response.get('status')} {_value(step.result['body'])}")
        step.failed = _is_error(response)


def _parsed(body: Any) -> Any:
    """Parse a text as JSON, unless it is past the limits of a value."""
    if not isinstance(body, str) or holds_over(body.encode(), MAX_ITEMS):
        return body
    return body if (tree := parse(body)) is None or not is_shallow(tree) else tree


def _is_error(response: dict[str, Any]) -> bool:
    return isinstance(status := response.get("status"), int) and status >= 400


def _notes(call: Call) -> list[str]:
    notes = [_SOURCES[call.source]] if call.source in _SOURCES else []
    if call.borrowed:
        notes = [f"borrowed from trace {call.borrowed}"]
    if call.attempt > 1:
        notes.append(f"attempt {call.attempt}")
    if call.stream:
        notes.append("streamed" if call.stream == "whole" else "stream closed early")
    if call.usage and (call.usage.input_tokens or call.usage.output_tokens):
        tokens = call.usage.input_tokens or 0, call.usage.output_tokens or 0
        notes.append("{:,} tokens in, {:,} out".format(*tokens))
    return notes


def _unfinished(call: Begin, turn: int) -> Step:
    kind: StepKind = "model" if call.effect == "model" else call.kind
    step = Step(kind, call.name, got="never finished", n=call.n, effect=call.effect, failed=True)
    step.turn, step.args = turn + (kind == "model"), plain(call.args)
    step.sent = _arguments(step.args)
    return step


def _outcome(trace: Trace) -> Step:
    end, numbers = trace.end, {call.n for call in trace.calls}
    step = Step("outcome", "did not end", failed=True)
    if end:
        step = Step("outcome", "cancelled" if end.status == "cancelled" else "returned", ms=end.ms)
        step.result = plain(end.result)
        step.got = "" if end.status == "cancelled" else _value(step.result, end.stream)
        if end.status == "cancelled" and trace.header.origin:
            step.title = "stopped"  # by the trial, as when its turns are done
        if end.error:
            step.title = "raised" if end.status != "cancelled" else step.title
            _raised(step, end.error)
        elif end.failure is not None:
            step.title, step.got, step.failed = "failed", _line(end.failure), True
            step.result = {"failed": end.failure, "returned": step.result}
    step.notes = [trace.problem] if trace.problem else []
    if trace.end and trace.end.unseen:
        step.notes.append(f"it also reached {', '.join(trace.end.unseen)}, which was not recorded")
    step.marks = [mark.reason for mark in trace.marks if mark.call not in numbers]
    return step


def _raised(step: Step, error: Raised) -> None:
    step.got, step.failed = _line(error.summary), True
    step.result = {"raised": error.type, "message": error.message}


def _arguments(args: Any) -> str:
    if not isinstance(args, dict):
        return "" if args is None else brief(args, _WIDTH)
    return _line(", ".join(f"{name}={brief(value, _WIDTH)}" for name, value in args.items()))


def _value(value: Any, stream: str | None = None) -> str:
    if stream and isinstance(value, list) and all(isinstance(chunk, str) for chunk in value):
        value = "".join(value)
    return _line(value) if isinstance(value, str) else brief(value, _WIDTH)


def _line(text: str, limit: int = _WIDTH) -> str:
    return shorten(" ".join(text[: 20 * limit].split()), limit)


def _children(trace: Trace) -> dict[int, list[Call]]:
    """The calls that are directly inside each call, by its number. The run itself is 0."""
    children, numbers = defaultdict(list), {call.n for call in trace.calls}
    for call in trace.calls:
        children[call.parent if call.parent in numbers else 0].append(call)
    return children


def _reading_order(trace: Trace, like: Trace | None) -> list[int]:
    """List the call numbers depth first.

    Calls whose order was chance are sorted as in `like`, so that they do not show as a change.
    """
    tree, model, writes = _children(trace), _children(like) if like else {}, trace.writes()
    order: list[int] = []
    twins = {0: 0}
    waiting = [0]
    while waiting:
        order.append(n := waiting.pop())
        children = tree[n]
        if like and n in twins:
            found = _twins(children, model[twins[n]])
            twins |= {mine: twin.n for mine, twin in found.items()}
            turns = (list(calls) for _, calls in groupby(children, lambda call: call.turn))
            children = [call for turn in turns for call in _rearranged(turn, found, writes)]
        waiting += [call.n for call in reversed(children)]
    return order[1:]


def _twins(mine: list[Call], theirs: list[Call]) -> dict[int, Call]:
    """Map the number of each call in `mine` to an equal call in `theirs`, if there is one."""

    def key(call: Call) -> tuple[int, str, bytes]:
        return call.turn, call.name, canonical(call.args)

    unpaired: dict[tuple[int, str, bytes], deque[Call]] = defaultdict(deque)
    for call in theirs:
        if call.effect != "model":
            unpaired[key(call)].append(call)
    others = (call for call in mine if call.effect != "model")
    return {call.n: equal.popleft() for call in others if (equal := unpaired[key(call)])}


def _rearranged(calls: list[Call], twins: dict[int, Call], writes: set[int]) -> list[Call]:
    """One turn's calls in their twins' order, unless that would move a write past a call."""
    paired = [call for call in calls if call.n in twins]
    wanted = sorted(paired, key=lambda call: twins[call.n].n)
    if wanted == paired:
        return calls
    for first, second in combinations(paired, 2) if writes else ():
        one, other = twins[first.n], twins[second.n]
        moved = one.n > other.n and (first.n in writes or second.n in writes)
        if moved and not (_side_by_side(first, second) or _side_by_side(other, one)):
            return calls
    moving = iter(wanted)
    return [next(moving) if call.n in twins else call for call in calls]


def _side_by_side(earlier: Call, later: Call) -> bool:
    return earlier.lane != later.lane or earlier.until >= later.n
