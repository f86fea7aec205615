"""The names of the objects. They are stored data: see docs/object-storage.md.

No object is ever changed, and a name follows from its trace alone. So an upload that is
repeated counts once, and writers need no lock.
"""

import os
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from dejarun.trace.events import RunStatus
from dejarun.trace.storage.summary import Summary

ROOT = "dejarun-1"
TRACES, RUNS, FAILED = (f"{ROOT}/{folder}" for folder in ("traces", "runs", "failed"))
POLICY = f"{ROOT}/retention.json"
HOUR = re.compile(r"\d{8}T\d\d")
TRACE = re.compile(r"(?P<id>[\w-]+)\.jsonl")

_ENTRY = re.compile(
    r"(?P<stamp>\d{8}T\d{9}Z)\.(?P<id>[\w-]+)"
    r"\.(?P<kind>ok|failed|cancelled|incomplete|mark-\d{8}T\d{12}Z-[0-9a-f]+)"
    r"\.(?P<calls>\d+)\.(?P<tenths>\d+)\.(?P<labels>[\w-]*)\.json"
)
_LONGEST_NAME = 255  # stores that keep objects as files allow no more


class Details(msgspec.Struct):
    """The body of an entry. A reason is free text, so it is never put in a name."""

    agent: str | None
    tags: dict[str, str]
    reason: str | None = None
    call: int | None = None
    at: datetime | None = None


class Entry(NamedTuple):
    """What the name of an index entry says of a run, or of a mark on it."""

    stamp: str
    id: str
    kind: str
    calls: int
    tenths: int  # of a millisecond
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
        return f"{FAILED if self.status == 'failed' else RUNS}/{hour_of(self.stamp)}/{self.name}"

    @property
    def is_mark(self) -> bool:
        return self.kind.startswith("mark")

    @property
    def status(self) -> RunStatus:
        return "failed" if self.is_mark else self.kind  # type: ignore[return-value]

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
    """The index has a folder for each, as a listing cannot start at the newest name."""
    return stamp[:11]


def mark_kind(at: datetime) -> str:
    return f"mark-{at.astimezone(UTC):%Y%m%dT%H%M%S%f}Z-{os.urandom(4).hex()}"


def safe_id(run_id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", run_id)[:48] or "_"


def trace_key(run_id: str) -> str:
    return f"{TRACES}/{safe_id(run_id)}.jsonl"
