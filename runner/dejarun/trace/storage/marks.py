"""Marks: the lines that say, after a run has ended, that it failed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from dejarun.common.diff import brief
from dejarun.common.paths import parse_path, select
from dejarun.errors import ConfigError, TraceError
from dejarun.redaction import stand_ins
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.trace import storage
from dejarun.trace.events import Call, Mark, Trace, standing
from dejarun.trace.plain import plain
from dejarun.trace.turns import reply_to

# A mark may state any of a case's expectations but `check`, which names code to import.
EXPECTATIONS = (
    "calls",
    "never_calls",
    "calls_in_order",
    "max_calls",
    "says",
    "never_says",
    "judge",
)

Expect = Mapping[str, Any] | Iterable[Mapping[str, Any]]


def mark_file(
    location: str,
    reason: str,
    call: int | None = None,
    *,
    match: str | Iterable[str] = (),
    expect: Expect = (),
) -> None:
    """Mark the trace at any path or URL."""
    trace = storage.read(location)
    append(location, trace, redacted(checked(trace, reason, call, match, expect), trace))


def checked(
    trace: Trace, reason: str, call: int | None, match: str | Iterable[str], expect: Expect
) -> Mark:
    """Make a mark, checking that it fits the trace. Raises TraceError or ConfigError."""
    paths = [match] if isinstance(match, str) else list(match)
    marked = _call(trace, call)
    if paths and marked is None:
        raise ConfigError("match names arguments of the wrong call. Give that call's number too.")
    for path in paths if marked else ():
        _check_path(path, [*_arguments(trace, marked)], f"{trace.source}: call {call}")
    items = [expect] if isinstance(expect, Mapping | str) else expect
    return Mark(reason, call, datetime.now(UTC), paths, [*map(_expectation, items)])


def withdrawal(trace: Trace, call: int | None, by: str | None) -> Mark:
    """The line that takes back the marks at a call, or all of them."""
    if not any(call in (None, mark.call) for mark in trace.marks):
        raise TraceError(
            f"{trace.source}: the trace has no mark{f' at call {call}' if call else ''}. "
            f"To see its marks, run: dejarun traces show {trace.header.id}"
        )
    return Mark("", call, datetime.now(UTC), withdraws=True, by=by)


def redacted(mark: Mark, trace: Trace, *first: Redactor) -> Mark:
    """The mark, passed through these redactors and then through the trace's own rules."""
    reason, expect = mark.reason.encode(errors="backslashreplace").decode(), mark.expect
    for redactor in (*first, Redactor(rules_from(trace.header.redaction))):
        redactor.reserve(trace.data + msgspec.json.encode([reason, expect]))
        reason, expect = redactor.text(reason), redactor.value(expect)
    return replace(mark, reason=reason, expect=expect)


def append(location: str, trace: Trace, mark: Mark) -> None:
    """Append a mark, unless the trace already has it, so that labels can be loaded again."""
    if not any(says_the_same(each, mark) for each in trace.marks):
        storage.append_mark(location, msgspec.json.encode(mark) + b"\n")
        trace.marks = standing([*trace.marks, mark])


def says_the_same(one: Mark, other: Mark) -> bool:
    """Whether two marks say the same, whoever made them and when.

    Stand-ins in the reason are ignored, since redaction numbers them anew for each mark.
    """
    first, second = (
        replace(each, reason=stand_ins.IN_TEXT.sub("", each.reason), at=None, by=None)
        for each in (one, other)
    )
    return first == second


def ever_made(trace: Trace) -> list[Mark]:
    """The trace's marks, those that were taken back included."""
    lines = (line for line in trace.data.splitlines() if line.startswith(b'{"type":"mark"'))
    found = list(trace.marks)
    for line in lines:
        with suppress(msgspec.MsgspecError):  # it was cut off
            found.append(msgspec.json.decode(line, type=Mark))
    return [mark for mark in found if not mark.withdraws]


def describe(mark: Mark) -> str:
    """One line on who made a mark and when, and what it asks of a trial."""
    when = f" on {mark.at.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if mark.at else ""
    return f"by {mark.by or 'someone'}{when}; expects {wanted(mark)}"


def wanted(mark: Mark) -> str:
    """What a mark asks of a trial, in words."""
    parts = []
    for kind, value in (pair for item in mark.expect for pair in item.items()):
        is_bare = isinstance(value, dict) and value.keys() in ({"tool"}, {"text"})
        parts.append(f"{kind}: {brief(next(iter(value.values())) if is_bare else value, 300)}")
    if mark.call:
        same = f" with the same {', '.join(mark.match)}" if mark.match else ""
        parts.insert(0, f"that call {mark.call} is not made again{same}")
    return ", and ".join(parts) or "only that a judge does not find this failure again"


def _call(trace: Trace, n: int | None) -> Call | None:
    found = next((call for call in trace.calls if call.n == n), None)
    if n is not None and found is None:
        raise TraceError(
            f"{trace.source}: there is no call {n}. "
            f"For the numbers, run: dejarun traces show {trace.header.id}"
        )
    return found


def _arguments(trace: Trace, call: Call | None) -> Iterator[Any]:
    """Yield the arguments that `match` may name: a call's, its parents', and its turn's."""
    if call is None:
        return
    if call.effect != "model":
        yield plain(call.args)
        if call.kind == "http":
            yield plain(call.args.get("body"))
    yield from _arguments(trace, _call(trace, call.parent or None))
    for each in trace.calls:
        if each.turn == call.turn and each.effect == "model":
            yield from (ask.arguments for ask in reply_to(each, trace).tool_calls)
        elif each.turn == call.turn and call.effect == "model":
            yield plain(each.args)


def _check_path(text: str, candidates: list[Any], place: str) -> None:
    try:
        path = parse_path(text)
    except ValueError as error:
        raise ConfigError(f"match: {error}") from None
    if not any(next(select(each, path), None) for each in candidates):
        names = dict.fromkeys(
            name for each in candidates if isinstance(each, dict) for name in each
        )
        there = f"Its arguments are: {', '.join(names)}." if names else "It has none."
        raise ConfigError(f'{place} has no argument "{text}". {there}')


def _expectation(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and "check" in given:
        raise ConfigError(
            'A mark cannot expect a "check": a trace is data, and never chooses what is imported. '
            "Promote the trace, and give the check to its case."
        )
    if not isinstance(given, Mapping) or len(given) != 1 or next(iter(given)) not in EXPECTATIONS:
        raise ConfigError(
            f"expect takes dicts with one of the keys {', '.join(EXPECTATIONS)}, as in "
            '[{"calls": {"tool": "refund"}}].'
        )
    try:
        item: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(dict(given)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"expect holds a value that JSON cannot ({error}).") from None
    return item
