"""The names of the objects. They are stored data: see docs/object-storage.md.

Only `traces redact` changes an object, and a name follows from its trace alone. So an upload that
is repeated counts once, and writers need no lock.
"""

import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import NamedTuple, cast

import msgspec

from dejarun.trace.events import Mark, RunStatus
from dejarun.trace.storage.summary import Ends, Summary

ROOT = "dejarun-1"
TRACES, RUNS, FAILED = (f"{ROOT}/{folder}" for folder in ("traces", "runs", "failed"))
PACKS = f"{ROOT}/packs"
POLICY = f"{ROOT}/retention.json"
HOUR = re.compile(r"\d{8}T\d\d")
TRACE = re.compile(r"(?P<id>[\w-]+)\.jsonl")

_ENTRY = re.compile(
    r"(?P<stamp>\d{8}T\d{9}Z)\.(?P<id>[\w-]+)"
    r"\.(?P<kind>ok|failed|cancelled|incomplete"
    r"|mark-\d{8}T\d{12}Z-[0-9a-f]+(?:-ok|-cancelled|-incomplete)?)"
    r"\.(?P<calls>\d+)\.(?P<tenths>\d+)\.(?P<labels>[\w-]*)\.json"
)
_MOST_WORDS = 32_768  # characters
_LONGEST_NAME = 255  # stores that keep objects as files allow no more


class Details(msgspec.Struct):
    """The body of an entry. A reason is free text, so it is never put in a name."""

    agent: str | None
    tags: dict[str, str]
    reason: str | None = None
    call: int | None = None
    at: datetime | None = None
    # From format 2. A search downloads the trace of an entry that has no words.
    mark: str | None = None  # its line
    input: str | None = None
    words: str | None = None
    format: int = 1

    @classmethod
    def of(cls, ends: Ends) -> "Details":
        run = ends.with_input()
        words = " ".join(dict.fromkeys(f"{ends.words()} {ends.call_words()}".split()))
        kept = words if len(words) <= _MOST_WORDS else None
        return cls(run.agent, run.tags, run.reason, input=run.input, words=kept, format=2)

    @property
    def mark_line(self) -> str:
        mark = Mark(self.reason or "", self.call, self.at)
        return self.mark or msgspec.json.encode(mark).decode() + "\n"


class Entry(NamedTuple):
    """What the name of an index entry says of a run, or of a mark on it."""

    stamp: str
    id: str
    kind: str
    calls: int
    tenths: int  # the run's duration, in tenths of a millisecond
    labels: str  # agent and tags; empty if they are too long for a name

    @classmethod
    def of(cls, summary: Summary, kind: str, stamp: str) -> "Entry":
        labels = urlsafe_b64encode(msgspec.json.encode([summary.agent, summary.tags]))
        numbers = max(0, summary.calls), max(0, round(summary.ms * 10))
        entry = cls(stamp, safe_id(summary.id), kind, *numbers, labels.decode().rstrip("="))
        return entry if len(entry.name) <= _LONGEST_NAME else entry._replace(labels="")

    @classmethod
    def parse(cls, name: str) -> "Entry | None":
        if not (found := _ENTRY.fullmatch(name)):
            return None
        stamp, run_id, kind, calls, tenths, labels = found.groups()
        return cls(stamp, run_id, kind, int(calls), int(tenths), labels)

    @property
    def name(self) -> str:
        return ".".join(map(str, self)) + ".json"

    @property
    def key(self) -> str:
        folder = FAILED if self.is_mark or self.status == "failed" else RUNS
        return f"{folder}/{hour_of(self.stamp)}/{self.name}"

    @property
    def is_mark(self) -> bool:
        return self.kind.startswith("mark")

    @property
    def status(self) -> RunStatus:
        """The run's status.

        A mark that does not leave the run failed has the status that it does leave at the end of
        its name.
        """
        return cast(RunStatus, [*self.kind.split("-"), "failed"][3] if self.is_mark else self.kind)

    @property
    def started(self) -> datetime:
        return datetime.fromisoformat(f"{self.stamp[:15]}.{self.stamp[15:]}")

    def named_details(self) -> Details | None:
        if not self.labels:
            return None
        data = urlsafe_b64decode(self.labels + "==")
        return Details(*msgspec.json.decode(data, type=tuple[str | None, dict[str, str]]))


def stamp_of(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y%m%dT%H%M%S%f}"[:-3] + "Z"


def hour_of(stamp: str) -> str:
    """The hour of a time stamp.

    The index has a folder for each hour, as a listing cannot start at the newest name.
    """
    return stamp[:11]


def mark_kind(at: datetime, status: RunStatus) -> str:
    kind = f"mark-{at.astimezone(UTC):%Y%m%dT%H%M%S%f}Z-{os.urandom(4).hex()}"
    return kind if status == "failed" else f"{kind}-{status}"


def safe_id(run_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", run_id)[:48] or "_"


def pack_key(hour: str) -> str:
    return f"{PACKS}/{hour}.json"


def trace_key(run_id: str) -> str:
    return f"{TRACES}/{safe_id(run_id)}.jsonl"
