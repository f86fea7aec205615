"""The runs that reach the daemon from other tools: pushed as OTLP over HTTP, or pulled."""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable
from functools import partial
from threading import Event

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dejarun.common.text import plural
from dejarun.config import Deployment
from dejarun.config.specs.settings import Source
from dejarun.daemon.health import Health, log
from dejarun.daemon.scheduler import ScheduledTask
from dejarun.daemon.web.access import credentials
from dejarun.importing import otlp, sources
from dejarun.importing.backlog import Backlog, Full
from dejarun.importing.importer import ImportedRun, Importer
from dejarun.importing.records import MISSHAPEN, Damage
from dejarun.net.compression import decompress_up_to
from dejarun.providers.wire import loads
from dejarun.runtime.context import system_clock
from dejarun.trace import storage

MOST_BYTES = 20 * 2**20  # the largest request, once decompressed
_AT_ONCE = 4
_READ_TIMEOUT = 30  # seconds that a client has to send its request
_RETRY = 5  # seconds, for Retry-After
_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_TOO_LARGE = f"A request may hold {MOST_BYTES // 2**20} MB. Send smaller batches."


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Ingest:
    """The two OTLP endpoints, and the writer of the runs that they receive."""

    def __init__(
        self,
        deployment: Callable[[], Deployment],
        health: Health,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._deployment, self._health, self._clock = deployment, health, clock
        self._backlog = Backlog(deployment, self._warn_if_unusable, clock)
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._warned: set[str] = set()
        self._retry = 0.0

    def routes(self) -> list[Route]:
        """The OTLP routes.

        They check `web.ingest_token` themselves, so that the token opens no other route.
        """
        return [Route(f"/v1/{each}", self._export, methods=["POST"]) for each in ("traces", "logs")]

    def write_due(self) -> None:
        if self._clock() < self._retry:
            return
        self._retry = self._clock() + _RETRY
        with self._health.watching("import_failed", "Runs that came over OTLP cannot be stored"):
            for problem in self._backlog.write_due():
                log("run_left_out", problem, logging.WARNING)
            self._retry = 0.0

    def _warn_if_unusable(self, run: ImportedRun) -> None:
        if run.fidelity == "unusable" and run.missing[0] not in self._warned:
            self._warned.add(run.missing[0])
            message = f"No eval can use run {run.id} of {run.agent}. It lacks {run.missing[0]}."
            log("run_unusable", message, logging.WARNING)

    async def _export(self, request: Request) -> Response:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        signal = request.url.path.rpartition("/")[2]
        try:
            self._admit(request, media_type)
            async with self._room:
                body, coding = await _body(request), request.headers.get("content-encoding", "")
                rejected = await run_in_threadpool(self._take, body, coding, media_type, signal)
        except _Refused as refusal:
            return _failure(refusal, media_type)
        return _success(rejected, media_type, signal)

    def _admit(self, request: Request, media_type: str) -> None:
        token = (self._deployment().settings.web.ingest_token or "").strip()
        if not token:
            raise _Refused(404, "This daemon takes no OTLP. To turn it on, set web.ingest_token.")
        if not hmac.compare_digest(credentials(request.headers)[1], token.encode()):
            raise _Refused(401, "Give web.ingest_token as a bearer token.")
        if media_type not in (_JSON, _PROTOBUF):
            raise _Refused(415, f"Send {_PROTOBUF} or {_JSON}.")

    def _take(self, body: bytes, coding: str, media_type: str, signal: str) -> list[Damage]:
        try:
            if len(body := decompress_up_to(body, coding, MOST_BYTES)) > MOST_BYTES:
                raise _Refused(413, _TOO_LARGE)
            message = loads(body) if media_type == _JSON else otlp.from_protobuf(body, signal)
            if not isinstance(message, dict):
                raise ValueError
            records = [*otlp.read(message)]
        except MISSHAPEN:
            raise _Refused(400, f"The body is not an OTLP message in {media_type}.") from None
        try:
            self._backlog.add(records)
        except Full:
            raise _Refused(503, "The backlog is full. Send this again later.") from None
        except OSError as error:
            self._health.blame("import_failed", "backlog", "Spans cannot be stored", error)
            raise _Refused(503, "The spans cannot be stored. Send this again later.") from None
        self._health.clear("import_failed", "backlog")
        return [record for record in records if isinstance(record, Damage)]


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_READ_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BYTES:
                    raise _Refused(413, _TOO_LARGE)
    except (TimeoutError, ClientDisconnect):
        raise _Refused(503, "The body did not arrive in time. Send it again.") from None
    return bytes(body)


def _success(rejected: list[Damage], media_type: str, signal: str) -> Response:
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service

    why = rejected[0].why if rejected else ""
    if media_type == _JSON:
        counted = "rejectedSpans" if signal == "traces" else "rejectedLogRecords"
        partly = {"partialSuccess": {counted: str(len(rejected)), "errorMessage": why}}
        return JSONResponse(partly if rejected else {})
    # The answer for logs has the same fields under other names, so its bytes are the same.
    part = service.ExportTracePartialSuccess(rejected_spans=len(rejected), error_message=why)
    answer = service.ExportTraceServiceResponse(partial_success=part if rejected else None)
    return Response(answer.SerializeToString(), media_type=_PROTOBUF)


def _failure(refusal: _Refused, media_type: str) -> Response:
    headers = {503: {"Retry-After": str(_RETRY)}, 401: {"WWW-Authenticate": "Bearer"}}
    status, text = refusal.status, refusal.message.encode()
    if media_type != _PROTOBUF:
        return JSONResponse({"message": refusal.message}, status, headers.get(status))
    # A google.rpc.Status with only its message: field 2, and a length under 128.
    return Response(bytes([0x12, len(text)]) + text, status, headers.get(status), _PROTOBUF)


def source_tasks(deployment: Deployment, stopping: Event) -> list[ScheduledTask]:
    """A task for each of `traces.sources`, which also runs when the daemon starts."""
    return [
        ScheduledTask(
            f"dejarun/source-{number}",
            source.schedule,
            deployment.zone,
            partial(_pull, source, deployment, stopping),
            lambda: True,
            "import_failed",
        )
        for number, source in enumerate(deployment.settings.traces.sources, 1)
    ]


def _pull(source: Source, deployment: Deployment, stopping: Event) -> bool:
    folder = storage.open(deployment.settings.traces.dir)
    importer = Importer(deployment, folder, source.agent, source.failed)
    try:
        sources.pull(source, importer, deployment, system_clock(), stopping)
    except sources.Stopped:
        return False
    tally, name = importer.tally, sources.label(source)
    if tally.problems:
        raise sources.SourceError(
            f"{plural(len(tally.problems), 'record')} left out. {tally.problems[0]}"
        )
    log("source_pulled", f"{name}: {plural(tally.new, 'new run')}.", new=tally.new)
    return True
