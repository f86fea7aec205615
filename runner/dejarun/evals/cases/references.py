"""Choose the runs that did not fail, and whose first action a suite watches."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from dejarun.errors import TraceError
from dejarun.evals.cases.seeding import can_run, general, outdated, slug
from dejarun.expect import observe
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.trace.storage.summary import Summary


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
        fresh = (at for id, at in listed.items() if id not in pinned and id not in passed_over)
        locations = list(fresh)
        found = list(_read(_spread(locations, 10 * limit), fits))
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


def _spread(newest_first: list[str], most: int) -> list[str]:
    return newest_first[:: max(1, len(newest_first) // most)]


def _read(locations: Iterable[str], fits: Callable[[Trace], bool]) -> Iterator[ReferenceRun]:
    for location in locations:
        with suppress(TraceError):  # there are others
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
