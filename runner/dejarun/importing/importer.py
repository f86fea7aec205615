"""Stores imported records as traces. A run that is already stored only gains what it lacked."""

import hashlib
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from sys import intern

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.config import Deployment
from dejarun.config.specs.settings import ScoreRule
from dejarun.errors import TraceError
from dejarun.importing import late_parts
from dejarun.importing.conventions import is_read
from dejarun.importing.records import MISSHAPEN, Damage, Record, Score, Span, digest, misshapen
from dejarun.importing.runs import NO_MODEL_CALL, NO_ROOT, Fidelity, Run, assemble
from dejarun.importing.turns import Turn
from dejarun.importing.writing import as_trace, spans_of, turns_in
from dejarun.providers import read_reply
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.trace import storage
from dejarun.trace.events import Mark, RunStatus, Trace, response_text
from dejarun.trace.reader import parse_trace
from dejarun.trace.rewrite import remove_known
from dejarun.trace.storage import marks
from dejarun.trace.storage.remote import RemoteFolder
from dejarun.trace.storage.summary import read_ends
from dejarun.trace.writer import TooLarge

_decode = msgspec.json.Decoder(Record).decode
_CACHE_KIB = 32 * 1024


class Spool:
    """A temporary SQLite database, which moves to a nameless file once it outgrows its cache.

    The records are not redacted yet, so they are encrypted, with a key that only memory holds.
    """

    def __init__(self) -> None:
        self._key, self._count = os.urandom(32), 0
        self._database = sqlite3.connect("")
        self._database.executescript(
            f"""PRAGMA cache_size = -{_CACHE_KIB}; PRAGMA journal_mode = OFF;
            CREATE TABLE records (n INTEGER PRIMARY KEY, trace TEXT, data BLOB);
            CREATE INDEX by_trace ON records (trace);"""
        )

    def add(self, record: Record) -> None:
        self._count += 1
        data = self._cipher(self._count, msgspec.json.encode(record))
        try:
            row = self._count, digest(record.trace), data
            self._database.execute("INSERT INTO records VALUES (?, ?, ?)", row)
        except sqlite3.Error as error:
            raise TraceError(
                f"The records cannot be sorted ({error}). Point TMPDIR at a disk with more room."
            ) from None

    def traces(self) -> int:
        return int(
            self._database.execute("SELECT count(DISTINCT trace) FROM records").fetchone()[0]
        )

    def groups(self) -> Iterator[list[Record]]:
        """Each trace's records, in the order that the traces first appeared."""
        rows = self._database.execute(
            """SELECT trace, n, data
            FROM (SELECT trace, min(n) AS first FROM records GROUP BY trace ORDER BY first LIMIT -1)
            CROSS JOIN records INDEXED BY by_trace USING (trace)"""
        )
        for _, group in groupby(rows, itemgetter(0)):
            yield [_decode(self._cipher(n, data)) for _, n, data in group]

    def close(self) -> None:
        self._database.close()

    def _cipher(self, n: int, data: bytes) -> bytes:
        """Encrypt or decrypt, with SHAKE-128 of the key and the row's number as the keystream."""
        stream = hashlib.shake_128(self._key + n.to_bytes(8)).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))


IN_PARTS = "links between its parts, which were redacted apart"


class ImportedRun(Struct, gc=False):
    """A summary of one stored run."""

    id: str
    agent: str | None
    status: RunStatus
    fidelity: Fidelity
    missing: list[str]
    model_calls: int
    tool_calls: list[str]  # the names that the model asked for, in order


class Tally(Struct):
    """The totals of an import."""

    new: int = 0
    updated: int = 0
    known: int = 0
    not_agents: int = 0  # traces with no span of a model, a tool or an agent
    stray_scores: int = 0  # scores whose run was not found
    scores: Counter[str] = msgspec.field(default_factory=Counter)
    has_rules: bool = False
    problems: list[str] = []


class Importer:
    """One import into a folder of traces. `told` is called with each run that it finds."""

    def __init__(
        self,
        deployment: Deployment,
        folder: storage.TraceFolder,
        agent: str | None = None,
        failed: Sequence[str] = (),
        told: Callable[[ImportedRun], None] = lambda run: None,
        tally: Tally | None = None,
    ) -> None:
        self.tally = tally or Tally()
        self._deployment, self.folder, self._told = deployment, folder, told
        self.agent = agent
        self.rules = [*map(ScoreRule.parse, failed or deployment.settings.traces.failed)]
        self.tally.has_rules |= bool(self.rules)

    def add_all(
        self, records: Iterable[Record], progress: Callable[[int, int], None] = lambda n, of: None
    ) -> None:
        """Take the records of any runs, in any order."""
        with closing(Spool()) as spool:
            for record in records:
                if isinstance(record, Damage):
                    self._report(f"{record.place}: {record.why}")
                if record.trace.strip("?"):
                    spool.add(record)
                elif isinstance(record, Score):  # such as a whole session's
                    self.tally.stray_scores += 1
            total = spool.traces()
            for done, group in enumerate(spool.groups(), 1):
                self.add(group)
                progress(done, total)

    def add(
        self, records: Sequence[Record], missing: Sequence[str] = (), earlier: bytes = b""
    ) -> None:
        """Take the records of one run. Raises TraceError or OSError if it cannot be stored.

        `earlier` is a redacted part of the run that is kept somewhere other than in its trace.
        """
        trace_id = records[0].trace
        location = self._find(digest(trace_id))
        stored = storage.read(location) if location else None
        redactor = new_redactor(self._deployment)
        try:
            if stored and not _is_all_of(stored, records):
                scout = new_redactor(self._deployment)
                records = late_parts.without_new_text(records, stored.data, scout)
                missing = [*missing, *late_parts.losses(stored.data)]
                redactor.reserve(stored.data)
            run, scores = assemble(records)
            self.tally.scores.update(each.name for each in scores)
            if run:
                run.agent, run.missing = self.agent or run.agent, [*missing, *run.missing]
            if stored or run:
                self._told(_row(self._store(stored, run, scores, records, redactor, earlier)))
            else:
                self.tally.stray_scores += len(scores)
                self.tally.not_agents += not scores and not isinstance(records[0], Damage)
        except TooLarge as error:
            self._report(f"The run {trace_id} is left out: {error}.")
        except MISSHAPEN as error:
            self._report(f"The run {trace_id} is left out. {misshapen(error)}")

    def stored_text(self, run_id: str) -> bytes:
        """Read the run's trace if a local folder has it. Any thread may call this."""
        with suppress(OSError, TraceError, KeyError):
            return Path(self._locations[run_id]).read_bytes()
        return b""

    @cached_property
    def _locations(self) -> dict[str, str]:
        ids = {} if self.folder.is_remote else self.folder.ids("")
        return {run_id: location for location, run_id in ids.items()}

    def _report(self, problem: str) -> None:
        if problem not in self.tally.problems[-1:]:
            self.tally.problems.append(problem)

    def _store(
        self,
        trace: Trace | None,
        run: Run | None,
        scores: list[Score],
        records: Sequence[Record],
        redactor: Redactor,
        earlier: bytes,
    ) -> Trace:
        """Write a new run, or add to the stored one, and return the resulting trace."""
        run_id, now = digest(records[0].trace), datetime.now(UTC)
        redactor.reserve(msgspec.json.encode(records))
        places = _learn_from_other_spans(records, run, redactor)
        failing = [s for s in scores if any(r.fails(s.name, s.value, s.label) for r in self.rules)]
        if trace is None:
            assert run is not None
            data = as_trace(run, run_id, now, redactor)
            data = _with_line(data, late_parts.tag_line(redactor, earlier, places))
            trace = parse_trace(data, self._save(run_id, data, now))
            _mark(trace, failing, redactor)
            self.tally.new += 1
            return trace
        data, joined = trace.data, _joined(run, records, trace)
        if joined:
            data = _rewritten(trace, joined, redactor)
        elif run and failing:  # a comment may repeat what the run shows to be a secret
            as_trace(run, run_id, now, redactor)
        # A late span may show that something stored is a secret.
        redactor.reserve(data)
        data = remove_known(data, redactor)
        data = _with_line(data, late_parts.tag_line(redactor, earlier + trace.data, places))
        if data != trace.data:
            storage.rewrite(trace.source, data)
            trace = parse_trace(data, trace.source)
        is_changed = _mark(trace, failing, redactor) or joined is not None
        self.tally.updated += is_changed
        self.tally.known += not is_changed
        return trace

    def _save(self, run_id: str, data: bytes, now: datetime) -> str:
        if isinstance(self.folder, RemoteFolder):
            return self.folder.upload(data)
        location = self._locations[run_id] = self.folder.save(data.decode(), now)
        return location

    def _find(self, run_id: str) -> str | None:
        if self.folder.is_remote:
            return min(self.folder.ids(run_id), default=None)
        if (location := self._locations.get(run_id)) and not _is_whole(location):
            Path(self._locations.pop(run_id)).unlink(missing_ok=True)
        return self._locations.get(run_id)


def new_redactor(deployment: Deployment) -> Redactor:
    """A redactor for one run, with the deployment's rules and secrets."""
    redactor = Redactor(rules_from(deployment.settings.redact.model_dump()))
    for secret in deployment.secrets:
        redactor.learn(secret)
    return redactor


def _attributes(records: Sequence[Record]) -> Iterator[tuple[Span, str]]:
    spans = (each for each in records if isinstance(each, Span))
    return ((span, name) for span in spans for name in span.attributes if is_read(name))


def _learn_from_other_spans(
    records: Sequence[Record], run: Run | None, redactor: Redactor
) -> list[str]:
    """Teach the redactor the secrets in the other spans, and return the places that named one.

    A span that is not stored, such as the root, may be the one that labels a password.
    """
    models, places = _span_ids(run.model_calls if run else ()), []
    for span, name in _attributes(records):
        if span.id not in models:
            learned = redactor.learned
            redactor.value(span.attributes[name])
            places += [digest(span.id + name)] if redactor.learned != learned else []
    return places


def _is_all_of(stored: Trace, records: Sequence[Record]) -> bool:
    """Whether the records hold every span of the stored trace, and each that named a secret."""
    ids = {each.id for each in records if isinstance(each, Span)}
    if not ids or not all(ids.issuperset(spans_of(call)) for call in stored.calls):
        return False
    places = late_parts.held(stored.data)[1]
    return not places or places <= {digest(span.id + name) for span, name in _attributes(records)}


def _with_line(data: bytes, line: bytes) -> bytes:
    """Insert a line before a trace's end line, unless it is there already."""
    end = b'\n{"type":"end"'
    return data if line in data else data.replace(end, b"\n" + line + end[1:], 1)


def _is_whole(path: str) -> bool:
    """Whether a trace exists and has its end.

    Retention may have removed it, or an import may have been killed while writing it.
    """
    try:
        return os.path.getsize(path) > 0 and read_ends(path, with_input=False).end is not None
    except FileNotFoundError:
        return False


def _mark(trace: Trace, failing: list[Score], redactor: Redactor) -> bool:
    """Mark the trace for its failing scores, and return whether a mark was added.

    A score marks only once, so a mark that was withdrawn stays withdrawn.
    """
    made, count = {(mark.by, mark.call) for mark in marks.ever_made(trace)}, len(trace.marks)
    for each in failing:
        call = next((call.n for call in trace.calls if each.span in spans_of(call)), None)
        by = redactor.text(f"the score {each.name}")
        if (by, call) not in made:
            reason = each.comment.strip() or f"{each.name} is {each.label or f'{each.value:g}'}"
            mark = Mark(reason, call, datetime.now(UTC), by=by)
            marks.append(trace.source, trace, marks.redacted(mark, trace, redactor))
    return len(trace.marks) > count


def _rewritten(before: Trace, run: Run, redactor: Redactor) -> bytes:
    assert before.header.imported is not None
    data = as_trace(run, before.header.id, before.header.imported.at, redactor)
    return data + _marks_moved(before, parse_trace(data, before.source))


def _joined(run: Run | None, records: Sequence[Record], stored: Trace) -> Run | None:
    """The run to store in place of the stored one, or None if the records add nothing to it."""
    imported, turns = stored.header.imported, turns_in(stored)
    root = next((r for r in records if isinstance(r, Span) and r.is_root), None)
    if imported is None or stored.end is None:
        return None
    if run is None:
        if root is None:
            return None
        run = Run(root.trace, imported.source, "", root.start, 0.0, root.error, [])
    old, new = _span_ids(turns), _span_ids(run.turns)
    kept = [turn for turn in turns if not new.issuperset(turn.spans)]
    gains_root = NO_ROOT in imported.missing and NO_ROOT not in run.missing
    is_fuller = not kept and len(run.assess()[1]) < len(imported.missing)
    is_usable_now = not kept and imported.fidelity == "unusable" != run.assess()[0]
    gains_error = run.error and not stored.end.failure
    if new <= old and not (gains_root or gains_error or is_fuller or is_usable_now):
        return None
    run.agent = stored.header.agent or run.agent
    if NO_ROOT not in imported.missing:
        run.missing = [what for what in run.missing if what != NO_ROOT]
    if kept:
        solved = (NO_MODEL_CALL, NO_ROOT if gains_root else "")
        lacks = [what for what in imported.missing if what not in solved]
        run.missing = [IN_PARTS, *lacks, *run.missing]
        taken = _span_ids(kept)
        fresh = (turn for turn in run.turns if taken.isdisjoint(turn.spans))
        run.turns = sorted([*kept, *fresh], key=lambda turn: turn.start)
    if kept or root is None:  # the outcome may be in the stored part alone
        started = int(stored.header.started.timestamp() * 1e9)
        run.start, run.ms = min(run.start or started, started), max(run.ms, stored.end.ms)
        run.error = run.error or stored.end.failure
    return run


def _span_ids(turns: Iterable[Turn]) -> set[str]:
    return {span for turn in turns for span in turn.spans}


def _marks_moved(before: Trace, after: Trace) -> bytes:
    """Rewrite the marks' lines to use the new numbers of their calls."""
    turns = {s: c.turn for c in after.calls if c.effect == "model" for s in spans_of(c)}
    moved = {c.turn: turns.get(spans_of(c)[0]) for c in before.calls if c.effect == "model"}
    numbers: dict[int | None, int] = {}
    for turn, now in moved.items():
        old, new = (
            [c.n for c in t.calls if c.turn == n] for t, n in ((before, turn), (after, now))
        )
        numbers |= zip(old, new, strict=False)
    lines = (line for line in before.data.splitlines() if line.startswith(b'{"type":"mark"'))
    ids: dict[str | None, str] = {}
    data = b""
    for mark in (msgspec.json.decode(line, type=Mark) for line in lines):
        now_at = replace(mark, call=numbers.get(mark.call), of=ids.get(mark.of))
        ids[mark.id] = now_at.id
        data += msgspec.json.encode(now_at) + b"\n"
    return data


def _row(trace: Trace) -> ImportedRun:
    header, calls = trace.header, [call for call in trace.calls if call.effect == "model"]
    asked = [ask.name for call in calls for ask in read_reply(response_text(call)).tool_calls]
    imported = header.imported
    fidelity, missing = (imported.fidelity, imported.missing) if imported else ("exact", [])
    # An import holds a row for each run, and most of them repeat the same few texts.
    agent = header.agent and intern(header.agent)
    missing, asked = [*map(intern, missing)], [*map(intern, asked)]
    return ImportedRun(header.id, agent, trace.status, fidelity, missing, len(calls), asked)
