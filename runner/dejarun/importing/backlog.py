"""The runs whose spans are still arriving over OTLP.

Each is held in memory as it came. Until its trace is written, a redacted journal of it is on
disk, from which a restarted daemon goes on.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

import msgspec
from msgspec.structs import replace

from dejarun.common.files import write_atomically
from dejarun.config import Deployment
from dejarun.importing import late_parts
from dejarun.importing.conventions import is_read
from dejarun.importing.importer import IN_PARTS, ImportedRun, Importer, new_redactor
from dejarun.importing.records import Event, Record, Span, digest
from dejarun.redaction.redactor import Redactor
from dejarun.trace import storage

MOST_BYTES = 64 * 2**20
# In seconds since a run's last span. A written run is kept a while longer, for late spans.
AFTER_ROOT, IDLE, KEPT = 2, 30, 600
_RELIST = 300  # seconds for which the list of stored traces is trusted
_JOURNAL = ".1.jsonl"  # with the version of its format
_OVERHEAD = 1000  # bytes, for the objects around a record

_encode, _decode = msgspec.json.encode, msgspec.json.Decoder(Span | Event).decode


class Full(Exception):
    """Raised when the backlog has no room until more of it is written."""


@dataclass
class _Pending:
    journal: Path
    touched: float
    records: list[Span | Event] = field(default_factory=list)
    size: int = 0
    redactor: Redactor | None = None
    recovered: int = 0  # how many of its records came from the journal, and so are redacted
    earlier: bytes | None = None  # the redacted part of the run that is only on disk
    journaled: int = 0
    written: int = 0
    has_root: bool = False
    matters: bool = False  # true if it has an agent's span, or an error that may have ended one

    def add(self, records: Iterable[Span | Event], size: int) -> None:
        self.size += size
        for record in records:
            is_root = isinstance(record, Span) and record.is_root
            self.has_root |= is_root
            self.matters |= isinstance(record, Event) or bool(record.attributes)
            self.matters |= isinstance(record, Span) and is_root and bool(record.error)
            self.records.append(record)

    @property
    def is_owed(self) -> bool:
        return self.matters and self.written < len(self.records)


class Backlog:
    """The runs that are not yet written. Any thread may add spans, and one calls `write_due`."""

    def __init__(
        self,
        deployment: Callable[[], Deployment],
        told: Callable[[ImportedRun], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._deployment, self._told, self._clock = deployment, told, clock
        self._folder = deployment().settings.state / "ingest"
        self._lock, self._runs = Lock(), dict[str, _Pending]()
        self._size, self._is_pressed = 0, False
        self._importer: tuple[Importer, Deployment, float] | None = None
        for journal in sorted(self._folder.glob(f"*{_JOURNAL}")):
            self._recover(journal)

    def add(self, records: Iterable[Record]) -> None:
        """Add records to their runs.

        Once this returns, the records survive a restart. Raises Full or OSError.
        """
        groups: dict[str, list[Span | Event]] = defaultdict(list)
        for record in records:
            if isinstance(record, Span):
                record.attributes = {k: v for k, v in record.attributes.items() if is_read(k)}
            if isinstance(record, Span | Event):
                groups[digest(record.trace)].append(record)
        sizes = {key: len(_encode(group)) + _OVERHEAD * len(group) for key, group in groups.items()}
        with self._lock:
            self._make_room(sum(sizes.values()))
            for run_id, group in groups.items():
                run = self._run(run_id)
                if run.earlier is None:
                    run.earlier = self._importer_for(self._deployment()).stored_text(run_id)
                if run.earlier:
                    redactor = new_redactor(self._deployment())
                    group = late_parts.without_new_text(group, run.earlier, redactor)
                run.add(group, sizes[run_id])
                run.touched = self._clock()
                self._size += sizes[run_id]
                if run.matters:
                    self._journal(run)

    def write_due(self) -> list[str]:
        """Write the runs that have ended or gone quiet, and return a message for each one left out.

        Raises if the traces cannot be stored. Those runs stay, and are tried again.
        """
        now, due = self._clock(), []
        with self._lock:
            for run_id, run in [*self._runs.items()]:
                quiet = now - run.touched
                if run.is_owed:
                    if self._is_pressed or quiet >= (AFTER_ROOT if run.has_root else IDLE):
                        due.append((run, run.records[:]))
                elif quiet >= (KEPT if run.matters else IDLE):
                    self._size -= self._runs.pop(run_id).size
            self._is_pressed = False
        problems: list[str] = []
        failure: Exception | None = None
        for run, records in due:
            try:
                problems += self._write(run, records)
            except Exception as error:  # one run must not hold up the others
                failure, self._importer = error, None
        if failure:
            raise failure
        return problems

    def _importer_for(self, deployment: Deployment) -> Importer:
        known = self._importer
        if not known or known[1] is not deployment:
            folder = storage.open(deployment.settings.traces.dir)
            importer = Importer(deployment, folder, told=self._told)
            known = self._importer = importer, deployment, self._clock() + _RELIST
        return known[0]

    def _write(self, run: _Pending, records: list[Span | Event]) -> list[str]:
        with self._lock:
            if self._importer and self._clock() > self._importer[2]:
                self._importer = None
            importer = self._importer_for(self._deployment())
        importer.tally.problems.clear()
        missing, earlier = [IN_PARTS] if run.recovered else [], run.earlier or b""
        has_more = len(records) > run.recovered
        importer.add(records, missing + late_parts.losses(earlier) if has_more else [], earlier)
        with self._lock:
            run.written = len(records)
            if not run.is_owed:
                run.journal.unlink(missing_ok=True)
                run.journaled, run.redactor = 0, None
        return importer.tally.problems

    def _run(self, run_id: str) -> _Pending:
        if run_id not in self._runs:
            self._runs[run_id] = _Pending(self._folder / f"{run_id}{_JOURNAL}", self._clock())
        return self._runs[run_id]

    def _make_room(self, size: int) -> None:
        if self._size + size <= MOST_BYTES:
            return
        for run_id in [run_id for run_id, run in self._runs.items() if not run.is_owed]:
            self._size -= self._runs.pop(run_id).size
            if self._size + size <= MOST_BYTES * 0.9:
                return
        if self._runs and self._size + size > MOST_BYTES:
            self._is_pressed = True
            raise Full

    def _journal(self, run: _Pending) -> None:
        start, run.journaled = run.journaled if run.redactor else 0, 0  # until this succeeds
        redactor = run.redactor = run.redactor or new_redactor(self._deployment())
        redactor.reserve(_encode(run.records[start:]))
        learned, lines = redactor.learned, _lines(run.records[start:], redactor)
        if redactor.learned != learned:  # what came before may hold it as plain text
            start, lines = 0, _lines(run.records, redactor)
        if not start:  # no later part holds this place, so each is treated as late
            lines += late_parts.tag_line(redactor, run.earlier or b"", ["journal"])
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not start and run.journal.exists():
            write_atomically(run.journal, lines)
        else:
            with open(run.journal, "ab", opener=lambda p, flags: os.open(p, flags, 0o600)) as file:
                file.write(lines)
        run.journaled = len(run.records)

    def _recover(self, journal: Path) -> None:
        run = self._run(run_id := journal.name.removesuffix(_JOURNAL))
        data = journal.read_bytes()
        run.earlier = data + self._importer_for(self._deployment()).stored_text(run_id)
        for line in data.splitlines():
            with suppress(msgspec.DecodeError):  # a tag, or a torn line that was never acknowledged
                run.add([_decode(line)], len(line) + _OVERHEAD)
        run.recovered = len(run.records)
        self._size += run.size
        if not run.is_owed:
            journal.unlink()


def _lines(records: Iterable[Span | Event], redactor: Redactor) -> bytes:
    """The records as JSON lines, with all but their ids and times redacted."""
    lines = []
    for record in records:
        own = ("error", "service") if isinstance(record, Span) else ("body",)
        fields = {name: getattr(record, name) for name in ("name", "attributes", *own)}
        clean = {name: redactor.value(value) for name, value in fields.items()}
        lines.append(_encode(replace(record, **clean)) + b"\n")
    return b"".join(lines)
