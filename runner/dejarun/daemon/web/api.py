"""The JSON API under /api. One table gives both its routes and its OpenAPI document."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from datetime import datetime
from inspect import getdoc
from typing import Any, NamedTuple, get_type_hints
from urllib.parse import urlencode

import msgspec
from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dejarun.alerts.overview import AcceptanceView, AlertView, Overview, overview
from dejarun.common.results import (
    CaseResult,
    EvalSummary,
    Finding,
    Impact,
    Kind,
    Status,
    TrialResult,
)
from dejarun.config.schedules import next_run
from dejarun.daemon.web import openapi
from dejarun.daemon.web.changes import (
    AcceptChange,
    AlertChange,
    Change,
    Changes,
    MarkChange,
    SilenceChange,
    read_change,
)
from dejarun.daemon.web.reads import Reads, found, paged
from dejarun.operations.accept import outcome
from dejarun.operations.mark import Uptake
from dejarun.operations.traces import TraceDetail, trace_json
from dejarun.report.archive import Archive, read_report
from dejarun.report.model import DriftReport
from dejarun.store import StoredRun
from dejarun.store.records import RunState
from dejarun.trace.storage.summary import Summary

_PAGE, _LARGEST_PAGE = 50, 1000
_LONGEST_WAIT = 3600
_PAGING = ("limit", "before")


class RunView(Struct, omit_defaults=True):
    """A run of a job. Once it has ended, it has all the keys of a job in `dejarun run --json`."""

    id: int
    job: str
    kind: Kind
    state: RunState
    started: datetime
    finished: datetime | None
    ad_hoc: bool
    status: Status | None
    findings: list[Finding] | None = None
    cases: list[CaseResult] | None = None
    summary: EvalSummary | None = None
    trials: list[TrialResult] = []


class JobEntry(Struct):
    """A job in the configuration."""

    name: str
    kind: Kind
    schedule: str | None
    next_run: datetime | None
    status: Status | None  # the status of its last finished run
    last_run: RunView | None


class ReportEntry(Struct):
    """A past report."""

    id: str
    headline: str  # or why it cannot be read
    written: datetime | None = None
    quiet: bool = False


class Jobs(Struct, omit_defaults=True):
    """A page of jobs."""

    jobs: list[JobEntry]
    next: str | None = None


class Traces(Struct, omit_defaults=True):
    """A page of traces."""

    traces: list[Summary]
    next: str | None = None
    unreadable: list[str] = []


class Reports(Struct, omit_defaults=True):
    """A page of reports."""

    reports: list[ReportEntry]
    next: str | None = None


class Accepted(Struct):
    """What accepting did."""

    done: list[str]
    accepted: list[AcceptanceView]


class Preview(Struct):
    """What accepting an alert would do."""

    change: str  # to send with the accept, so that it takes nothing newer
    findings: list[Finding]
    impact: Impact | None
    impact_detail: str | None
    effect: str
    file: str | None
    diff: str


class Marked(TraceDetail):
    """A trace, and what the evals will make of it."""

    evals: list[Uptake] = []


class _Operation(NamedTuple):
    path: str
    handler: Callable[..., Any]
    query: tuple[str, ...] = ()
    body: type[Change] | None = None  # with one, it is a POST


class Api:
    """One method for each operation. Its docstring and its return type go into the document."""

    def __init__(self, reads: Reads, changes: Changes) -> None:
        self._reads, self._changes = reads, changes
        filters = ("q", "agent", "status", "tag", "since", "until")
        self._operations = [
            _Operation("/api/jobs", self.jobs, _PAGING),
            _Operation("/api/jobs/{name}/runs", self.start_run, ("wait",), Change),
            _Operation("/api/runs/{id}", self.run),
            _Operation("/api/alerts", self.alerts, ("all", *_PAGING)),
            _Operation("/api/alerts/{id}/ack", self.ack, (), AlertChange),
            _Operation("/api/alerts/{id}/silence", self.silence, (), SilenceChange),
            _Operation("/api/alerts/{id}/accept", self.preview),
            _Operation("/api/alerts/{id}/accept", self.accept, (), AcceptChange),
            _Operation("/api/accepted/{id}/undo", self.undo, (), Change),
            _Operation("/api/silences/{id}/end", self.end_silence, (), Change),
            _Operation("/api/traces", self.traces, (*filters, *_PAGING)),
            _Operation("/api/traces/{id}", self.trace),
            _Operation("/api/traces/{id}/marks", self.mark, (), MarkChange),
            _Operation("/api/traces/{id}/marks/{mark}/undo", self.unmark, (), Change),
            _Operation("/api/reports", self.reports, _PAGING),
            _Operation("/api/reports/{id}", self.report),
        ]

    def routes(self) -> list[Route]:
        routes = [
            Route(each.path, _endpoint(each), methods=["POST" if each.body else "GET"])
            for each in self._operations
        ]
        return [*routes, Route("/api/openapi.json", self._document), Route("/api", self._document)]

    def _document(self, request: Request) -> Response:
        described = [
            openapi.Described(
                each.path,
                each.handler.__name__,
                getdoc(each.handler) or "",
                each.query,
                each.body,
                get_type_hints(each.handler)["return"],
            )
            for each in self._operations
        ]
        root = "." + "/.." * (request.scope["path"].count("/") - 1)
        return as_json(openapi.document(described, root))

    def jobs(self, request: Request) -> Jobs:
        """The jobs, by name, each with its last finished run."""
        deployment, now = self._reads.deployment(), self._reads.clock()
        names, following = paged(sorted(deployment.jobs), str, *_paging(request))
        entries = []
        for job in map(deployment.job, names):
            runs = self._reads.store.history(job.name, limit=1, finished=True, light=True)
            schedule, last = job.spec.schedule, _run_view(runs[0]) if runs else None
            due = next_run(schedule, now, deployment.zone) if schedule else None
            entries.append(
                JobEntry(job.name, job.kind, schedule, due, last.status if last else None, last)
            )
        return Jobs(entries, following)

    def run(self, request: Request) -> RunView:
        """One run of a job, with its result and its trials."""
        return self._run(request.path_params["id"])

    async def start_run(self, request: Request, change: Change) -> RunView:
        """Run a job now. The status is 200 if it ended within `wait` seconds, and 202 if not."""
        wait = _number(request, "wait", 0, 0, _LONGEST_WAIT)
        started = await run_in_threadpool(self._changes.run, request.path_params["name"], change)
        if wait:
            await asyncio.wait([asyncio.wrap_future(started.ended)], timeout=wait)
        run = await run_in_threadpool(self._run, str(started.id))
        request.state.status = 200 if wait and run.state != "running" else 202
        return run

    def alerts(self, request: Request) -> Overview:
        """Alerts, silences, messages and accepted changes, as `dejarun alerts list --json`."""
        reads = self._reads
        everything = request.query_params.get("all", "0").lower() not in ("0", "false")
        shown = overview(reads.store, reads.deployment(), reads.clock(), everything=everything)
        paging = _paging(request, _LARGEST_PAGE)
        shown.alerts, shown.next = paged(shown.alerts, lambda alert: alert.id, *paging)
        return shown

    def ack(self, request: Request, change: AlertChange) -> AlertView:
        """Acknowledge an alert."""
        return self._changes.ack(request.path_params["id"], change)

    def silence(self, request: Request, change: SilenceChange) -> AlertView:
        """Silence an alert, or end the silences that hold it back."""
        return self._changes.silence(request.path_params["id"], change)

    def end_silence(self, request: Request, change: Change) -> Overview:
        """End a silence."""
        self._changes.end_silence(request.path_params["id"], change)
        return self.alerts(request)

    def preview(self, request: Request) -> Preview:
        """What accepting an alert would change."""
        ((_, proposal),) = self._changes.proposals(request.path_params["id"], AcceptChange())
        one = proposal.acceptance
        shown = one.findings, one.impact, one.impact_detail
        return Preview(",".join(one.changes), *shown, proposal.effect, one.file, proposal.diff)

    def accept(self, request: Request, change: AcceptChange) -> Accepted:
        """Make the change that an alert shows the new normal."""
        made = self._changes.accept(request.path_params["id"], change)
        return Accepted([*map(outcome, made)], [*map(AcceptanceView.of, made)])

    def undo(self, request: Request, change: Change) -> AcceptanceView:
        """Take back an accept. Its alert opens again."""
        return AcceptanceView.of(self._changes.undo(request.path_params["id"], change))

    def traces(self, request: Request) -> Traces:
        """Production traces, newest first, as `dejarun traces list --json`."""
        page, unreadable = self._reads.traces(request.query_params, _paging(request)[1])
        return Traces(page.traces, page.traces[-1].id if page.more else None, unreadable)

    def trace(self, request: Request) -> TraceDetail:
        """One trace, as `dejarun traces show --json`."""
        return trace_json(self._reads.lookup().by_id(request.path_params["id"]))

    def mark(self, request: Request, change: MarkChange) -> Marked:
        """Mark a run as failed, and learn which evals take it up."""
        trace = self._changes.mark(request.path_params["id"], change)
        evals = self._reads.uptake(trace, rehearse=True)
        return Marked(**msgspec.structs.asdict(trace_json(trace)), evals=evals)

    def unmark(self, request: Request, change: Change) -> TraceDetail:
        """Take back one mark."""
        ids = request.path_params
        return trace_json(self._changes.unmark(ids["id"], ids["mark"], change))

    def reports(self, request: Request) -> Reports:
        """Past reports, newest first."""
        covers, more = self._reads.reports(*_paging(request))
        entries = [
            ReportEntry(name, each)
            if isinstance(each, str)
            else ReportEntry(name, each.headline, each.written, each.quiet)
            for name, each in covers.items()
        ]
        return Reports(entries, entries[-1].id if more else None)

    def report(self, request: Request) -> DriftReport:
        """One report, as `dejarun report --json`."""
        file = Archive(self._reads.deployment()).file(request.path_params["id"], "json")
        return read_report(found(file, "There is no such report."), DriftReport)

    def _run(self, run_id: str) -> RunView:
        view = _run_view(self._reads.run(run_id))
        view.trials = self._reads.store.trials(view.id)
        return view


def as_json(value: object, status: int = 200) -> Response:
    return Response(json.dumps(msgspec.to_builtins(value)), status, media_type="application/json")


def _endpoint(operation: _Operation) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        if unknown := sorted(request.query_params.keys() - set(operation.query)):
            takes = ", ".join(operation.query) or "none"
            raise HTTPException(400, f'There is no parameter "{unknown[0]}". This takes {takes}.')
        change = [await read_change(request, operation.body)] if operation.body else []
        value = await run_in_threadpool(operation.handler, request, *change)
        value = await value if isinstance(value, Awaitable) else value
        response = as_json(value, getattr(request.state, "status", 200))
        if following := getattr(value, "next", None):
            kept = [pair for pair in request.query_params.multi_items() if pair[0] != "before"]
            response.headers["Link"] = f'<?{urlencode([*kept, ("before", following)])}>; rel="next"'
        if response.status_code == 202:
            response.headers["Location"] = f"../../runs/{value.id}"
        return response

    return endpoint


def _run_view(run: StoredRun) -> RunView:
    view = RunView(
        run.id, run.job, run.kind, run.state, run.started, run.finished, run.ad_hoc, run.status
    )
    if result := run.result:
        view.findings, view.cases, view.summary = result.findings, result.cases, result.summary
    return view


def _paging(request: Request, size: int = _PAGE) -> tuple[str | None, int]:
    return request.query_params.get("before"), int(
        _number(request, "limit", size, 1, _LARGEST_PAGE)
    )


def _number(request: Request, key: str, default: float, least: float, most: float) -> float:
    try:
        if least <= (number := float(request.query_params.get(key) or default)) <= most:
            return number
    except ValueError:
        pass
    raise HTTPException(400, f"{key}: give a number from {least} to {most}.")
