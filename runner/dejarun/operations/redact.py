"""Apply today's redaction rules to stored traces, and to all that was made from them.

The traces are rewritten last. Until then they hold the values, so a redaction that was cut short
finds those again.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from dejarun.config import Deployment
from dejarun.config.deployment import trace_cases
from dejarun.errors import ConfigError, TraceError
from dejarun.evals.cases import definition_of
from dejarun.evals.seeding import failure_name, general, name_without, words_in
from dejarun.jobs import retention
from dejarun.redaction.detect import Known
from dejarun.runtime import lending
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.trace.reader import parse_trace
from dejarun.trace.rewrite import redact_again, redactor_for

_QUIET_SECONDS = 3600  # an unfinished run counts as active for this long after its last line

# The new name or definition of a case by its old one, under the real path of the case's trace.
_Moves = dict[str, dict[str, str]]


class Redacted(NamedTuple):
    """What a redaction changed, or would change."""

    traces: dict[str, bool]  # each given trace that was read, and whether it changed
    kept: int  # trials, drafts and borrowed answers
    rows: int  # stored results and alerts
    reports: int
    problems: list[str]


def redact(deployment: Deployment, locations: Collection[str], *, dry_run: bool) -> Redacted:
    """Redact these traces in place. Raises ConfigError while an eval runs."""
    removed, problems, changes = Known(), list[str](), dict[str, bool]()
    redacted = partial(_redacted, deployment, removed)
    with (
        retention.existing_store(deployment) as store,
        _evals_held(deployment, None if dry_run else store),
    ):
        others = set(retention.files(deployment)) - set(map(os.path.abspath, locations))
        for location in (*locations, *others):
            try:
                changes[location] = redacted(location) is not None
            except TraceError as error:
                problems.append(str(error))
        changed = [*filter(changes.get, changes)]
        moves = _moves(deployment, store, changed, redacted) if store and removed.values else {}
        try:
            rows, reports = _redact_history(deployment, store, removed, moves, problems, dry_run)
            # A case's trace goes first, as its history has moved already.
            changed.sort(key=lambda location: os.path.realpath(location) not in moves)
            for location in () if dry_run else changed:
                try:
                    if trace := redacted(location):
                        storage.rewrite(location, trace.data)
                    moves.pop(os.path.realpath(location), None)
                except TraceError as error:
                    problems.append(str(error))
                    del changes[location]
        finally:  # a case whose trace stayed as it was gets its history back
            back = {new: old for each in moves.values() for old, new in each.items() if new != old}
            if store and back and not dry_run:
                store.revise_quotes(str, lambda new: back.get(new, new))
        kept = sum(changes.pop(location, False) for location in others - set(locations))
        kept += lending.redact(deployment, store, dry_run=dry_run) if store else 0
        if store and not dry_run:
            store.erase_old_rows()
    return Redacted(changes, kept, rows, reports, problems)


@contextmanager
def _evals_held(deployment: Deployment, store: Store | None) -> Iterator[None]:
    """Keep the evals from running, as a run would store its notes again as it first read them."""
    with ExitStack() as locks:
        for job in deployment.suite_jobs:
            if store and job.has_trials and not locks.enter_context(store.job_lock(job.name)):
                raise ConfigError(f"{job.name} is running. Try again once that run has ended.")
        yield


def _redacted(deployment: Deployment, removed: Known, location: str) -> Trace | None:
    """A stored trace under today's rules, or None if they hide no more of it.

    The values that they hide are added to `removed`.
    """
    trace = storage.read(location)
    own = deployment.settings.redact
    personal = dict.fromkeys(("personal", "people"), own.personal is not False)
    redactor = redactor_for(trace, own.model_dump(), personal, secrets=deployment.secrets)
    data = redact_again(trace.data, redactor)
    for stand_in, raw in redactor.raws.items():
        # Skip very short values, such as a day of birth, which would match unrelated numbers.
        if (len(raw) > 3 or stand_in.kind == "name") and raw.encode() not in removed.values:
            removed.add(raw.encode(), stand_in.kind)
    if data == trace.data:
        return None
    # An active run cannot be rewritten: its recorder would keep writing to the old file.
    is_fresh = (
        os.path.isfile(location) and os.path.getmtime(location) > time.time() - _QUIET_SECONDS
    )
    if trace.end is None and is_fresh:
        raise TraceError(f"{location}: the run may still be going on. Redact it once it has ended.")
    return parse_trace(data, f"{location}, once redacted")


def _moves(
    deployment: Deployment,
    store: Store,
    changed: Collection[str],
    redacted: Callable[[str], Trace | None],
) -> _Moves:
    """The names and definitions that the evals' present cases will have in their next run.

    A case's history is kept under both. Of two that now share a name, seeding keeps the older.
    """
    moves, files = defaultdict[str, dict[str, str]](dict), set(map(os.path.realpath, changed))
    taken, seeded = set[str](), []
    for job in (job for job in deployment.suite_jobs if job.has_trials):
        runs = [run for run in store.history(job.name, ad_hoc=True) if run.result]
        taken |= {case.name for run in runs if run.result for case in run.result.cases}
        whole = (run.result for run in runs if run.state == "finished" and not run.ad_hoc)
        last = next((each.cases for each in whole if each and each.cases), ())
        cases = [(case.name, case.trace, None) for case in last if case.copies and case.trace]
        listed = [(name, str(path), spec) for name, path, spec in trace_cases(job)]
        for name, location, spec in (*cases, *listed):
            with suppress(TraceError):  # retention has removed it
                file, old = os.path.realpath(location), storage.read(location)
                new = redacted(location) if file in files else None
                if new:
                    before, after = (definition_of(each, job.spec, spec) for each in (old, new))
                    moves[file][before] = after
                if spec is None:
                    seeded.append((old.header.started, file, name, new and failure_name(new)))
    for _, file, name, new_name in sorted(seeded, key=lambda each: each[0]):
        if new_name in (None, name):
            moves[file][name] = name
        elif new_name and new_name not in taken:
            moves[file][name] = new_name
            taken.add(new_name)
    return moves


def _redact_history(
    deployment: Deployment,
    store: Store | None,
    removed: Known,
    moves: _Moves,
    problems: list[str],
    dry_run: bool,
) -> tuple[int, int]:
    """Remove these values from stored results and alerts, and from reports, and count each kind."""
    from dejarun.report import revise_reports  # other commands need no templates

    if not removed.values:
        return 0, 0
    words = {word for value in removed.values for word in words_in(general(value.decode()))}
    names = {old: new for each in moves.values() for old, new in each.items()}

    def renamed(name: str) -> str:
        return names.get(name) or (name_without(name, words) if "/" in name else name)

    def without_them(text: str) -> str:
        data, parts, done = text.encode(errors="surrogatepass"), [], 0
        for start, end, _ in sorted(removed.find(data)):
            parts += [data[done:start], b"[redacted]"] if start >= done else []
            done = max(done, end)
        return b"".join([*parts, data[done:]]).decode(errors="surrogatepass")

    # The store goes first, as a daemon may write another report from it meanwhile.
    rows = store.revise_quotes(without_them, renamed, dry_run=dry_run) if store else 0
    return rows, revise_reports(deployment, without_them, renamed, problems, dry_run=dry_run)
