"""Chooses the traces that become cases: failures, and reference runs that did not fail."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice

from msgspec import Struct

from dejarun.errors import TraceError
from dejarun.evals.marks import blame
from dejarun.expect import observe
from dejarun.redaction.stand_ins import IN_TEXT as STAND_IN
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.trace.storage.folder import TraceFolder
from dejarun.trace.storage.summary import Summary

# Ids, amounts and dates differ between copies of one failure.
_PARTICULAR = re.compile(r"[\w.:-]+")
_DIGIT = re.compile(r"\d")
_LONGEST_SLUG = 40
_MOST_DOWNLOADS = 100  # for one kind of failure


class SeededFailure(Struct):
    """One way of failing on one input, however often it happened."""

    name: str
    kind: str  # the reason, without its ids and numbers
    trace: Trace
    location: str
    copies: int = 1
    pinned: bool = False


class Seeding(Struct):
    """The failures that become cases, and what was passed over."""

    chosen: list[SeededFailure]
    left_out: int  # traces
    unreadable: list[str]
    others: list[Summary]  # the recent runs that did not fail, newest first


def seed(
    folder: TraceFolder,
    agent: str | None,
    *,
    since: datetime,
    limit: int,
    pinned: Collection[str],
    covered: Collection[Trace],
) -> Seeding:
    """Choose the failures that become cases.

    `pinned` traces were cases last time, and are kept. `covered` ones are already listed cases.
    """
    covered_ids = {trace.header.id for trace in covered}
    covered_names = {failure_name(trace) for trace in covered if trace.status == "failed"}
    by_kind: dict[str, list[Summary]] = defaultdict(list)
    usable = [
        each
        for each in _listing(folder, agent, since)
        if each.arrived >= since or each.id in pinned
    ]
    for summary in usable:
        if summary.status == "failed" and summary.id not in covered_ids:
            by_kind[general(summary.reason or "")].append(summary)
    held = {kind for kind, copies in by_kind.items() if any(each.id in pinned for each in copies)}
    seeding = Seeding(
        [], 0, list(folder.unreadable), [each for each in usable if each.status == "ok"]
    )
    failures, taken = dict[str, list[SeededFailure]](), 0
    for kind in sorted(by_kind, key=lambda kind: (kind not in held, -len(by_kind[kind]), kind)):
        if taken >= limit:  # each kind read so far gets a case, so no room is left
            seeding.left_out += len(by_kind[kind])
            continue
        copies = by_kind[kind]
        if folder.is_remote:  # a fleet can fail in one way a million times
            most = max(_MOST_DOWNLOADS, 2 * limit)
            copies = copies[:most] + [each for each in copies[most:] if each.id in pinned]
            seeding.left_out += len(by_kind[kind]) - len(copies)
        found = _distinct(kind, copies, pinned, seeding.unreadable)
        if fresh := [failure for failure in found if failure.name not in covered_names]:
            failures[kind] = fresh
            taken += not all(is_unusable(failure.trace) for failure in fresh)
    ranked = sorted(_by_variety(failures), key=lambda failure: is_unusable(failure.trace))
    seeding.chosen = sorted(ranked[:limit], key=lambda failure: failure.name)
    seeding.left_out += sum(failure.copies for failure in ranked[limit:])
    return seeding


def _listing(folder: TraceFolder, agent: str | None, since: datetime) -> list[Summary]:
    """List the traces to seed from.

    A bucket's index finds the failures among millions. A folder is read whole, so only once.
    """
    if folder.is_remote:
        return folder.list(agent, "ok", since, _MOST_DOWNLOADS) + folder.list(agent, "failed")
    return folder.list(agent)


def failure_name(trace: Trace) -> str:
    """A name that is the same for every copy of a failure, so that a case keeps its name."""
    reason = general(trace.reason or "")
    arguments = json.dumps(
        trace.input and trace.input.arguments, sort_keys=True, ensure_ascii=False
    )
    path = [call.name for call in trace.calls if call.kind in ("tool", "mcp") and call.attempt == 1]
    blamed = blame(trace)
    parts = [
        reason,
        general(arguments),
        list(dict.fromkeys(path)),
        [m.tool for m in blamed.mistakes],
    ]
    # Failures whose marks expect different things stay separate cases.
    signature = json.dumps(parts + blamed.expect + [m.match for m in blamed.mistakes if m.match])
    return f"seed/{slug(reason) or 'failure'}-{hashlib.sha256(signature.encode()).hexdigest()[:8]}"


def name_without(name: str, words: set[str]) -> str:
    """A failure's name, with its reason hidden if that has one of these words."""
    reason, _, digest = name.removeprefix("seed/").rpartition("-")
    own = reason.split("-")
    is_cut = len(reason) == _LONGEST_SLUG and any(own[-1] and w.startswith(own[-1]) for w in words)
    return f"seed/redacted-{digest}" if is_cut or words.intersection(own) else name


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def slug(text: str) -> str:
    return "-".join(words_in(text)[:5])[:_LONGEST_SLUG]


def general(text: str) -> str:
    """The text in lower case, with stand-ins and words that hold a digit replaced by "#"."""
    text = _PARTICULAR.sub(_unless_particular, STAND_IN.sub("#", text))
    return " ".join(text.casefold().split())


def _unless_particular(word: re.Match[str]) -> str:
    return "#" if _DIGIT.search(word[0]) else word[0]


def _distinct(
    kind: str,
    newest_first: Iterable[Summary],
    pinned: Collection[str],
    unreadable: list[str],
) -> list[SeededFailure]:
    failures: dict[str, SeededFailure] = {}
    for summary in newest_first:
        try:
            trace = storage.read(summary.location)
        except TraceError as error:
            unreadable.append(str(error))
            continue
        name, is_pinned = failure_name(trace), summary.id in pinned
        if (failure := failures.get(name)) is None:
            failures[name] = SeededFailure(name, kind, trace, summary.location, pinned=is_pinned)
            continue
        failure.copies += 1
        failure.pinned |= is_pinned
        if can_run(trace) and (
            not can_run(failure.trace) or (is_pinned and not outdated(trace, failure.trace))
        ):
            failure.trace, failure.location = trace, summary.location
    return list(failures.values())


def can_run(trace: Trace) -> bool:
    return trace.problem is None and trace.input is not None and not is_unusable(trace)


def is_unusable(trace: Trace) -> bool:
    """Whether a trace was imported from an export that lacks the model's requests."""
    return trace.header.imported is not None and trace.header.imported.fidelity == "unusable"


def outdated(trace: Trace, newer: Trace) -> bool:
    """Whether a tool that `trace` called had changed by the time of `newer`."""
    if trace.header.agent != newer.header.agent:
        return False
    then, now = trace.header.tools, newer.header.tools
    return any(then.get(call.name) != now.get(call.name) for call in trace.calls)


def _by_variety(failures: dict[str, list[SeededFailure]]) -> list[SeededFailure]:
    """Order failures with the present cases first, then one of each kind before any second."""
    kept = [failure for group in failures.values() for failure in group if failure.pinned]
    places: list[tuple[int, int, SeededFailure]] = []
    taken = Counter(failure.kind for failure in kept)
    for order, (kind, group) in enumerate(failures.items()):
        waiting = [failure for failure in group if not failure.pinned]
        waiting.sort(key=lambda failure: (not can_run(failure.trace), -failure.copies))
        places += [(taken[kind] + rank, order, each) for rank, each in enumerate(waiting)]
    return kept + [failure for *_, failure in sorted(places, key=lambda place: place[:2])]


class ReferenceRun(Struct):
    """A run that did not fail."""

    name: str
    trace: Trace
    location: str
    turn: int
    tool: str | None


def choose(
    folder: storage.TraceFolder,
    agent: str | None,
    candidates: Sequence[Summary],
    limit: int,
    pinned: Sequence[str],
    passed_over: Collection[str],
    fits: Callable[[Trace], bool],
) -> list[ReferenceRun]:
    """Choose the reference runs.

    Earlier choices stay while their traces last. Then each main tool gets one run before any gets a
    second.
    """
    listed = {each.id: each.location for each in candidates}
    earlier = _read(_pinned(folder, pinned, listed, passed_over), fits)
    kept = list(islice((r for r in earlier if agent in (None, r.trace.header.agent)), limit))
    if len(kept) < limit:
        locations = [at for id, at in listed.items() if id not in pinned and id not in passed_over]
        spread = locations[:: max(1, len(locations) // (10 * limit))]
        found = list(_read(spread, fits))
        # Only the newest may be of use, as when content capture has just been turned on.
        if len(found) < limit and len(locations) >= 20 * limit:
            found = list(_read(locations[: 10 * limit], fits)) + found
        kept += _varied(found, kept, limit - len(kept))
    return sorted(kept, key=lambda each: each.name)


def main_call(trace: Trace) -> tuple[int, str | None]:
    """The turn and tool of the first write that the model asked for, else of its first call."""
    writes, calls = trace.writes(), [call for call in observe(trace).calls if call.turn]
    main = min(calls, key=lambda c: (c.asked is None, c.number not in writes), default=None)
    return (main.turn, main.tool) if main else (1, None)


def _pinned(
    folder: storage.TraceFolder, ids: Sequence[str], listed: dict[str, str], gone: Collection[str]
) -> Iterator[str]:
    for id in ids:
        if id not in gone:
            with suppress(TraceError):  # retention has removed it
                yield listed.get(id) or folder.find(id)


def _read(locations: Iterable[str], fits: Callable[[Trace], bool]) -> Iterator[ReferenceRun]:
    for location in locations:
        with suppress(TraceError):  # skip it, as another run will do
            trace = storage.read(location)
            has_model = any(call.effect == "model" for call in trace.calls)
            if trace.status == "ok" and can_run(trace) and has_model and fits(trace):
                turn, tool = main_call(trace)
                name = f"reference/{slug(tool or 'answer')}-{trace.header.id[-8:]}"
                yield ReferenceRun(name, trace, location, turn, tool)


def _varied(found: list[ReferenceRun], kept: list[ReferenceRun], room: int) -> list[ReferenceRun]:
    def start(run: ReferenceRun) -> str:
        return repr([run.trace.input, run.tool, run.turn])

    found = [run for run in found if not outdated(run.trace, found[0].trace)]
    starts, taken = {start(run) for run in kept}, Counter(run.tool for run in kept)
    likes = Counter(general(each) for each in starts)
    distinct = {key: run for run in reversed(found) if (key := start(run)) not in starts}
    waiting = [(general(key), run) for key, run in reversed(distinct.items())]
    chosen: list[ReferenceRun] = []
    while waiting and len(chosen) < room:
        best = min(
            range(len(waiting)), key=lambda n: (taken[waiting[n][1].tool], likes[waiting[n][0]])
        )
        like, run = waiting.pop(best)
        chosen.append(run)
        taken[run.tool] += 1
        likes[like] += 1
    return chosen
