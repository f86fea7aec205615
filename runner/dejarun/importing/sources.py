"""Pulls runs and scores from the APIs of Langfuse and LangSmith, resuming where it stopped."""

import base64
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec

from dejarun.common.files import write_atomically
from dejarun.config import Deployment
from dejarun.config.specs.settings import LangfuseSource, LangSmithSource, Source
from dejarun.errors import DejarunError
from dejarun.importing import containers
from dejarun.importing.importer import Importer
from dejarun.importing.records import Record, Span, digest
from dejarun.net.client import HttpClient, HttpError
from dejarun.net.retry_after import pause_before_retry
from dejarun.providers.wire import Object, first, loads, obj, objects, string

_OVERLAP = timedelta(hours=1)  # each pull reads this much again, for spans that came late
_LONGEST_RUN = timedelta(days=30)
_MOST_ASKED = 100  # unfinished runs to ask about in one pull
_WINDOW = timedelta(days=1)
_LONGEST_WINDOW = timedelta(days=64)
_PAGE = 100
_KEYS = "Check its keys, and that its url is that of the project's region."


class SourceError(DejarunError):
    """A source could not be read. What was read before the error is stored."""


class Stopped(Exception):
    """The daemon is stopping, and the next pull goes on from the last whole window."""


def label(source: Source) -> str:
    """A name for messages, with no key in it."""
    place = source.project if isinstance(source, LangSmithSource) else urlsplit(source.url).hostname
    return f"{source.type} ({place})"


def pull(
    source: Source, importer: Importer, deployment: Deployment, now: datetime, stopping: Event
) -> None:
    """Import what a source has gained since the last pull.

    The first pull goes back as far as `traces.retention`. Raises SourceError or Stopped.
    """
    if any("${" in str(value) for value in source.model_dump().values()):
        raise SourceError(f'{label(source)}: a variable is not set. "dejarun check" names it.')
    settings, project = deployment.settings, source.model_dump(include={"project", "public_key"})
    with HttpClient() as client:
        connection = _Connection(source, client, stopping)
        reader: _Langfuse | _LangSmith
        if isinstance(source, LangfuseSource):
            reader = _Langfuse(source, connection)
        else:
            reader = _LangSmith(source, connection)

        def file_for(rules: object) -> Path:
            name = digest(repr((source.url, project, importer.folder.location, rules)))
            return settings.state / "sources" / name

        file_for(None).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        intake = _Intake(importer, label(source), file_for("unfinished"), now)
        # Scores have a position for each set of rules, so that a new rule sees the old scores.
        for rows, rules in ((reader.spans, None), (reader.scores, importer.rules)):
            start, length = now - settings.traces.retention, _WINDOW
            with suppress(FileNotFoundError, ValueError):
                start = min(datetime.fromisoformat(file_for(rules).read_text()), now)
            while True:
                end, before = min(start + length, now), connection.requests
                intake.take(rows(*_in_utc(start - _OVERLAP, end)))
                write_atomically(file_for(rules), end.isoformat().encode())
                if end == now:
                    break
                is_sparse = connection.requests - before <= 2
                start, length = end, min(4 * length, _LONGEST_WINDOW) if is_sparse else _WINDOW
        # These come last, so that a run which the source cannot give holds up no new one.
        for trace in intake.next_unfinished():
            intake.take(reader.spans(*_in_utc(now - _LONGEST_WINDOW, now), trace))


def _in_utc(start: datetime, end: datetime) -> tuple[str, str]:
    return start.astimezone(UTC).isoformat(), end.astimezone(UTC).isoformat()


class _Intake:
    """Imports a source's rows, and keeps a file of the runs whose root span has not ended.

    A source finds spans by their start, so no later window holds the root of a long run.
    """

    def __init__(self, importer: Importer, name: str, file: Path, now: datetime) -> None:
        self._importer, self._name, self._file, self._now = importer, name, file, now
        self._unfinished: dict[str, datetime] = {}  # when first seen, by the source's id
        with suppress(FileNotFoundError, msgspec.DecodeError):
            kept = msgspec.json.decode(file.read_bytes(), type=dict[str, datetime])
            self._unfinished = {id: at for id, at in kept.items() if now - at < _LONGEST_RUN}

    def next_unfinished(self) -> Iterator[str]:
        """Yield the runs that an earlier pull left unfinished, and whose turn it is.

        Each goes to the back of the queue, since a run that was killed never ends.
        """
        for trace in [id for id, at in self._unfinished.items() if at < self._now][:_MOST_ASKED]:
            self._unfinished[trace] = self._unfinished.pop(trace, self._now)
            yield trace

    def take(self, rows: Iterable[Object]) -> None:
        ended: set[str] = set()

        def records() -> Iterator[Record]:
            for n, row in enumerate(rows, 1):
                trace = string(first(obj(row), "traceId", "trace_id"))
                for record in containers.records(row, f"{self._name}, row {n}"):
                    if trace and isinstance(record, Span):
                        self._unfinished.setdefault(trace, self._now)
                        if record.is_root and (record.end or row.get("type") == "EVENT"):
                            ended.add(trace)
                    yield record

        try:
            self._importer.add_all(records())
            self._unfinished = {id: at for id, at in self._unfinished.items() if id not in ended}
        finally:
            write_atomically(self._file, msgspec.json.encode(self._unfinished))


class _Connection:
    def __init__(self, source: Source, client: HttpClient, stopping: Event) -> None:
        self._client, self._stopping, self.name = client, stopping, label(source)
        self._base = source.url.rstrip("/").removesuffix("/api/v1").removesuffix("/api/public")
        self.headers: dict[str, str] = {}
        self.requests = 0

    def ask(self, path: str, fields: Object, method: str = "GET") -> Any:
        """Send a request and parse its answer, waiting out rate limits and short outages."""
        fields = {key: value for key, value in fields.items() if value is not None}
        body = msgspec.json.encode(fields) if method == "POST" else b""
        url = self._base + path + ("" if body else f"?{urlencode(fields)}")
        headers = self.headers | {"accept": "application/json", "content-type": "application/json"}
        self.requests += 1
        for attempt in count(1):
            if self._stopping.is_set():
                raise Stopped
            try:
                response = self._client.send(method, url, headers, body, timeout=120.0)
            except HttpError as error:
                problem, is_passing = str(error), error.kind in ("timeout", "unreachable")
                pause = pause_before_retry(attempt, {})
            else:
                if response.ok:
                    with suppress(ValueError):
                        return loads(response.body)
                is_passing = response.status in (408, 429) or response.status >= 500
                remedy = "The next pull tries again." if is_passing else _KEYS
                what = "with something other than JSON" if response.ok else response.status
                problem = f"{path} answered {what}. {remedy}"
                pause = pause_before_retry(attempt, response.headers)
            if pause is None or not is_passing:
                break
            self._stopping.wait(pause)
        raise SourceError(f"{self.name}: {problem}")

    def pages(self, fetch: Callable[[Any], tuple[Any, Any]]) -> Iterator[Object]:
        """Yield the rows of every page.

        `fetch` takes a cursor, and gives its rows and the next cursor. A page may be empty.
        """
        cursor, seen = None, set()
        while True:
            rows, cursor = fetch(cursor)
            if not isinstance(rows, list) or str(cursor) in seen:
                raise SourceError(f"{self.name}: its answer is not the next page. {_KEYS}")
            yield from rows
            if not cursor:
                return
            seen.add(str(cursor))


class _Langfuse:
    _UNCUT = "attributes,attributes.gen_ai.tool.definitions,resourceAttributes,tools"

    def __init__(self, source: LangfuseSource, connection: _Connection) -> None:
        keys = base64.b64encode(f"{source.public_key}:{source.secret_key}".encode()).decode()
        connection.headers["authorization"] = f"Basic {keys}"
        self._connection = connection

    def spans(self, start: str, end: str, trace: str | None = None) -> Iterator[Object]:
        wanted = {"fields": "core,basic,io,model,usage,metadata", "expandMetadata": self._UNCUT}
        wanted |= {"fromStartTime": start, "toStartTime": end}
        return self._rows("v2/observations", wanted | {"traceId": trace})

    def scores(self, start: str, end: str) -> Iterator[Object]:
        query = {"fields": "details,subject", "fromTimestamp": start, "toTimestamp": end}
        return self._rows("v3/scores", query)

    def _rows(self, resource: str, query: Object) -> Iterator[Object]:
        def fetch(cursor: Any) -> tuple[Any, Any]:
            fields = query | {"limit": _PAGE, "cursor": cursor}
            page = obj(self._connection.ask(f"/api/public/{resource}", fields))
            return page.get("data"), obj(page.get("meta")).get("cursor")

        return self._connection.pages(fetch)


class _LangSmith:
    _SELECTS = (
        *("ID", "NAME", "RUN_TYPE", "START_TIME", "END_TIME", "ERROR", "EXTRA", "METADATA"),
        *("INPUTS", "OUTPUTS", "PARENT_RUN_IDS", "TRACE_ID", "DOTTED_ORDER"),
    )

    def __init__(self, source: LangSmithSource, connection: _Connection) -> None:
        connection.headers["x-api-key"] = source.api_key
        if source.workspace:
            connection.headers["x-tenant-id"] = source.workspace
        self._connection, self._project = connection, source.project

    @cached_property
    def _project_id(self) -> Any:
        found = objects(self._connection.ask("/api/v1/sessions", {"name": self._project}))
        if not found:
            raise SourceError(f"{self._connection.name}: there is no such project. Check its name.")
        return found[0].get("id")

    def spans(self, start: str, end: str, trace: str | None = None) -> Iterator[Object]:
        query = {"project_ids": [self._project_id], "selects": self._SELECTS, "page_size": _PAGE}
        query |= {"min_start_time": start, "max_start_time": end, "trace_id": trace}

        def fetch(cursor: Any) -> tuple[Any, Any]:
            page = self._connection.ask("/api/v2/runs/query", query | {"cursor": cursor}, "POST")
            return obj(page).get("items"), obj(page).get("next_cursor")

        return self._connection.pages(fetch)

    def scores(self, start: str, end: str) -> Iterator[Object]:
        query = {"session": self._project_id, "min_created_at": start, "max_created_at": end}

        def fetch(offset: Any) -> tuple[Any, Any]:
            fields = query | {"limit": _PAGE, "offset": offset or 0}
            rows = self._connection.ask("/api/v1/feedback", fields)
            return rows, (offset or 0) + _PAGE if len(objects(rows)) == _PAGE else None

        return self._connection.pages(fetch)
