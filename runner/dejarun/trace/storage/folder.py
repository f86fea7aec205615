"""A folder of traces, with one file for each run, named by its time, agent and id."""

import builtins
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from heapq import heappush, heappushpop
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from dejarun.common.files import write_atomically
from dejarun.common.text import shorten
from dejarun.errors import ConfigError, TraceError
from dejarun.trace.events import End, Header, RunStatus, why_missing
from dejarun.trace.reader import header_in, parse_header, read_text
from dejarun.trace.sinks import FileSink
from dejarun.trace.storage.summary import Query, Summary, summarise

DEFAULT_RETENTION = timedelta(days=30)
_NAME = re.compile(r"(?P<started>\d{8}T\d{6})Z-[\w-]*\.(?P<id>[\w-]+)\.jsonl")
# Azure names a container as container@account.
_URL = re.compile(r"(abfss?://[\w-]+@|[a-z][a-z0-9+]*://)[^@?#*\[\]\x00-\x1f]+")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_STAMP = "%Y%m%dT%H%M%S"
_SECOND = timedelta(seconds=1)
_ALL = Query()
_order = attrgetter("started", "id")
_MOST_AGENTS = 100
MOST_ARRIVALS = 250_000  # how many of the newest runs are searched for new traces
_POLICY, TOTAL = ".retention", ".usage"
_OWN_FILES = _POLICY, TOTAL, ".gitignore"

Paths = Iterable[str | os.PathLike[str]]


def is_url(location: str | os.PathLike[str]) -> bool:
    return isinstance(location, str) and "://" in location and not location.startswith("file://")


def as_path(location: str | os.PathLike[str]) -> str:
    return os.fspath(location).removeprefix("file://")


def checked_url(url: str) -> str:
    """Check a URL for traces.

    It is logged and stored, so it may hold no secret, and the error never quotes it.
    """
    if not _URL.fullmatch(url.rstrip("/")) or url.startswith(("http://", "https://")):
        raise ConfigError(
            "A URL for traces looks like s3://bucket/prefix, with no password, query or wildcard. "
            "Give credentials and the endpoint in the environment, as in AWS_ACCESS_KEY_ID and "
            "AWS_ENDPOINT_URL."
        )
    return url.rstrip("/")


def file_name(header: Header, at: datetime | None = None) -> str:
    """The name of a trace's file, which is safe whatever the agent is called."""
    agent, run_id = safe_name(header.agent or ""), safe_name(header.id)
    return f"{_stamp(at or header.started)}Z-{agent}.{run_id}.jsonl"


def safe_name(text: str) -> str:
    return _UNSAFE.sub("_", text)[:48]


def _stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):{_STAMP}}"


def id_in_name(location: str) -> str | None:
    named = _NAME.fullmatch(os.path.basename(location))
    return named["id"] if named else None


class Page(NamedTuple):
    """One page of a listing."""

    traces: list[Summary]
    more: bool
    total: int | None  # None where counting would mean reading every trace


class Policy(msgspec.Struct):
    """The retention policy that is stored beside the traces, as recorders read no config."""

    seconds: Annotated[float, msgspec.Meta(gt=0, le=4e9)]
    keep: list[str] = []  # names of files
    max_disk: int | None = None
    format: int = 2
    watched: list[str] = []  # ids of the reference runs that evals watch

    @property
    def retention(self) -> timedelta:
        return timedelta(seconds=self.seconds)


class TraceFolder:
    """A folder of traces on this host. `storage.open` also takes a URL."""

    is_remote = False
    most_read: int | None = None  # how many arrivals are worth reading, if each has a cost
    _policy = _POLICY

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.path.abspath(as_path(location))
        self.unreadable: list[str] = []  # a message for each trace that the last listing skipped

    def create(
        self,
        header: Header,
        at: datetime | None = None,
        retention: timedelta | None = None,
        max_disk: int | None = None,
    ) -> FileSink:
        """Create a trace's file.

        Only a bucket uses `retention` and `max_disk`, which it passes to its spool and uploader.
        """
        path = os.path.join(self.location, file_name(header, at))
        if not os.path.exists(os.path.join(self.location, ".gitignore")):
            self._prepare()
        return FileSink(path)

    def _prepare(self) -> None:
        os.makedirs(self.location, mode=0o700, exist_ok=True)
        # If the folder holds other files, keep its permissions, and do not hide them from git.
        names = os.listdir(self.location)
        ours = all(name.startswith(_OWN_FILES) or _NAME.fullmatch(name) for name in names)
        if ours:
            with suppress(PermissionError):
                os.chmod(self.location, 0o700)
        ignored = "*\n" if ours else f"/*T*Z-*.jsonl\n/{_POLICY}\n/{TOTAL}\n"
        self._put(".gitignore", ignored.encode())

    def save(self, text: str, at: datetime | None = None) -> str:
        """Store a whole trace, and return its location.

        Retention counts from `at`, since a trial's own clock is set back to its original's.
        """
        data = text.encode()
        header = parse_header(data.partition(b"\n")[0], "a new trace")
        with closing(self.create(header, at)) as sink:
            sink.append(data)
        return self._saved_at(sink, header)

    def _saved_at(self, sink: FileSink, header: Header) -> str:
        return sink.path

    def check(self) -> None:
        """Raise an error unless the traces can be listed."""
        next(self._entries(), None)

    def list(
        self,
        agent: str | None = None,
        status: RunStatus | None = None,
        since: datetime | None = None,
        limit: int | None = None,
        **filters: Any,
    ) -> builtins.list[Summary]:
        """List the traces that match, newest first. `filters` are the other fields of a `Query`."""
        return self._select(Query(agent, status, since, **filters), None, limit, paged=False).traces

    def page(
        self, status: RunStatus | None, before: str | None, size: int | None, **filters: Any
    ) -> Page:
        """List a page of traces, starting after the one whose id is `before`."""
        return self._select(Query(status=status, **filters), before, size, paged=True)

    def _select(self, query: Query, before: str | None, size: int | None, *, paged: bool) -> Page:
        """Read from the newest file back, and no further than `size` traces need."""
        self.unreadable = []
        if size is None and not (before or query.since):
            rows = filter(None, (self._summarise(entry.path, query) for entry in self._entries()))
            return Page(found := sorted(rows, key=_order, reverse=True), False, len(found))
        # A run began no later than its file's name says. A file named otherwise may be of any time.
        files = [(e.name[:15] if _NAME.fullmatch(e.name) else "~", e.path) for e in self._entries()]
        earliest = _stamp(query.since) if query.since else ""
        last = next(filter(None, map(self._summarise, self.ids(before) if before else ())), None)
        found, count = [], 0
        newest: builtins.list[str] = []  # a heap of the `size` + 1 latest start times
        for stamp, path in sorted(files, reverse=True):
            if size and len(newest) > size and stamp < newest[0]:
                total = len(files) - len(self.unreadable) if query == Query(inputs=True) else None
                break
            if stamp >= earliest and (summary := self._summarise(path, query)):
                count += 1
                if last is None or _order(summary) < _order(last):
                    found.append(summary)
                    if size:
                        keep = heappushpop if len(newest) > size else heappush
                        keep(newest, _stamp(summary.started))
        else:
            total = count
        found.sort(key=_order, reverse=True)
        return Page(found[:size], size is not None and len(found) > size, total)

    def _summarise(self, path: str, query: Query = _ALL) -> Summary | None:
        try:
            return summarise(path, query)
        except FileNotFoundError:
            pass  # pruned meanwhile
        except (TraceError, OSError) as error:
            self.unreadable.append(str(error))
        return None

    def agents(self) -> builtins.list[str]:
        """The names of the agents. One trace is read for each agent in the file names."""
        one_each = {entry.name[17:].partition(".")[0]: entry.path for entry in self._entries()}
        rows = map(self._summarise, islice(one_each.values(), _MOST_AGENTS))
        return sorted({row.agent for row in rows if row and row.agent})

    def arrivals(self, agent: str, since: datetime | None) -> builtins.list[tuple[datetime, str]]:
        """List the arrival time and location of an agent's traces, newest first.

        No file is opened, so one whose name does not give the agent is listed too. Only a
        bucket uses `since`, as it may hold too many older traces to list.
        """
        own, found = f"Z-{safe_name(agent)}.", []
        for entry in self._entries():
            name = entry.name
            if not _NAME.fullmatch(name):
                with suppress(FileNotFoundError):
                    found.append((datetime.fromtimestamp(entry.stat().st_mtime, UTC), entry.path))
            elif name.startswith(own, 15):
                with suppress(ValueError):
                    found.append((datetime.fromisoformat(name[:16]) + _SECOND, entry.path))
        return sorted(found, reverse=True)

    def without_others(
        self, agent: str, arrivals: builtins.list[tuple[datetime, str]]
    ) -> builtins.list[tuple[datetime, str]]:
        """Leave other agents' traces out of some arrivals, if that costs less than reading them."""
        return arrivals

    def pack(self, now: datetime) -> None:
        """Build the index that speeds up searches. Only a bucket has one."""

    def ids(self, prefix: str) -> dict[str, str]:
        """The run ids that start with the prefix, keyed by the location of their trace."""
        found = {}
        for entry in self._entries():
            named = _NAME.fullmatch(entry.name)
            summary = None if named else self._summarise(entry.path)
            run_id = named["id"] if named else summary.id if summary else ""
            if run_id.startswith(prefix):
                found[entry.path] = run_id
        return dict(sorted(found.items()))

    def find(self, prefix: str) -> str:
        return copies(prefix, [self])[0]

    def find_to_mark(self, prefix: str) -> str:
        return self.find(prefix)

    def declare(
        self,
        retention: timedelta,
        keep: Paths = (),
        max_disk: int | None = None,
        watched: Iterable[str] = (),
    ) -> None:
        """Store the policy that recorders prune by."""
        names = self._names(keep)
        policy = Policy(retention.total_seconds(), names, max_disk, watched=sorted(watched))
        if self._get(self._policy) != (data := msgspec.json.encode(policy)):
            self._put(self._policy, data)

    def policy(self) -> Policy:
        try:
            if (data := self._get(self._policy)) is None:
                return Policy(DEFAULT_RETENTION.total_seconds())
            return msgspec.json.decode(data, type=Policy)
        except (OSError, ValueError, msgspec.MsgspecError):
            raise TraceError(
                f"{self.location}/{self._policy} cannot be read, so no trace was removed. "
                "Remove it, and the next job writes it again."
            ) from None

    def _get(self, name: str) -> bytes | None:
        try:
            with open(f"{self.location}/{name}", "rb", buffering=0) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _put(self, name: str, data: bytes) -> None:
        with suppress(FileNotFoundError):  # nothing was recorded yet
            write_atomically(Path(self.location, name), data, 0o666)

    def prune_as_declared(self, retention: timedelta | None, now: datetime) -> None:
        self.prune(retention or self.policy().retention, now)

    def removable(self, keep: Paths) -> Callable[[str], bool]:
        """A test of whether a file, given by its name, may be removed.

        It may if the recorder named it, and neither `keep` nor the folder's policy holds it.
        """
        policy = self.policy()
        kept, spared = {*policy.keep, *self._names(keep)}, {None, *policy.watched}
        return lambda name: name not in kept and id_in_name(name) not in spared

    def prune(
        self, retention: timedelta, now: datetime, keep: Paths = (), *, dry_run: bool = False
    ) -> builtins.list[str]:
        """Remove old traces, and return their locations. A file with no header is left alone."""
        cutoff, may_remove, removed = now - retention, self.removable(keep), []
        stamp = _stamp(cutoff)
        for entry in self._entries():
            if not may_remove(entry.name) or entry.is_symlink():
                continue
            with suppress(FileNotFoundError, TraceError):
                if entry.name < stamp or entry.stat().st_mtime < cutoff.timestamp():
                    with open(entry.path, "rb") as file:
                        if head := file.read(2**20):
                            header_in(head, entry.path)
                    if not dry_run:
                        os.remove(entry.path)
                    removed.append(entry.path)
        return removed

    def sizes(self) -> dict[str, int]:
        """The disk space that each file named by the recorder takes, by path."""
        sizes = {}
        for entry in self._entries():
            if _NAME.fullmatch(entry.name) and not entry.is_symlink():
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    # Some file systems count a new file's blocks late.
                    sizes[entry.path] = max(stat.st_size, getattr(stat, "st_blocks", 0) * 512)
        return sizes

    def _names(self, paths: Paths) -> builtins.list[str]:
        here = Path(self.location).resolve()
        resolved = (Path(path).resolve() for path in paths)
        return sorted(path.name for path in resolved if path.parent == here)

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(self.location) as entries:
                yield from (e for e in entries if e.name.endswith(".jsonl") and e.is_file())
        except FileNotFoundError:
            return
        except OSError as error:
            raise TraceError(
                f"{self.location}: {error.strerror}. Point traces.dir at a folder you can read."
            ) from None


def copies(prefix: str, folders: Sequence[TraceFolder], files: Paths = ()) -> list[str]:
    """Find each copy of the one trace whose id starts with the prefix. Raises TraceError."""
    found: dict[str, str] = {}
    problems = []
    for folder in folders if prefix else ():
        try:
            found |= folder.ids(prefix)
        except TraceError as error:  # another folder may hold it
            problems.append(error)
    for path in map(str, files if prefix else ()):
        with suppress(TraceError):
            if (run_id := header_in(read_text(path), path).id).startswith(prefix):
                found[path] = run_id
    if len(ids := set(found.values())) > 1:
        shown = shorten(", ".join(sorted(ids)), 80)
        raise TraceError(f'"{prefix}" fits several traces ({shown}). Give more of the id.')
    if problems and not found:
        raise problems[0]
    if not found:
        raise TraceError(
            why_missing(prefix)
            or f'{folders[0].location}: no trace has an id that starts with "{prefix}". '
            "Retention may have removed it. See: dejarun traces list"
        )
    return list(found)


def mark_incomplete(path: str, why: str) -> None:
    """Mark a finished trace as incomplete, for a reason that came up after its run ended."""
    head, start, rest = Path(path).read_bytes().rpartition(b'\n{"type":"end"')
    if start:
        line, _, marks = rest.partition(b"\n")
        end = msgspec.json.decode(start + line, type=End)
        end.incomplete = end.incomplete or why
        write_atomically(path, b"\n".join([head, msgspec.json.encode(end), marks]))


def append_line(path: str, line: bytes) -> None:
    """Append a line to a trace's file. A file that was saved as UTF-16 becomes UTF-8."""
    text = read_text(path)
    line = line if text.endswith("\n") else b"\n" + line
    try:
        with open(path, "a+b", buffering=0) as file:
            file.seek(0)
            if json.detect_encoding(file.read(4)).startswith("utf-8"):
                file.write(line)
            else:
                write_atomically(path, text.encode() + line)
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}. Marking needs write access.") from None


def replace_file(path: str, data: bytes) -> None:
    try:
        times = os.stat(path)
        write_atomically(path, data)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # retention counts from it
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}. Redacting needs write access.") from None
