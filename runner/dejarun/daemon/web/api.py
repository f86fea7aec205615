"""The JSON API under /api. The pages' forms make their changes through it too."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime, timedelta
from threading import Lock
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from dejarun.alerts import oncall
from dejarun.alerts.oncall import AcceptanceView, AlertView, Overview, overview
from dejarun.alerts.wording import subject
from dejarun.common.durations import parse_duration
from dejarun.common.results import (
    CaseResult,
    EvalSummary,
    Finding,
    Impact,
    Kind,
    Status,
    TrialResult,
)
from dejarun.common.text import one_line
from dejarun.config.schedules import next_run
from dejarun.daemon.health import log
from dejarun.daemon.tasks import Busy, RequestedRuns, StartedRun
from dejarun.daemon.web import openapi
from dejarun.daemon.web.openapi import Operation
from dejarun.daemon.web.reads import Reads, found, paged
from dejarun.errors import ConfigError, TraceError
from dejarun.operations import mark
from dejarun.operations.accept import Acceptor, Proposal, outcome
from dejarun.operations.mark import Uptake
from dejarun.operations.traces import TraceDetail, trace_json
from dejarun.report import ReportEntry, read_report
from dejarun.report.model import DriftReport
from dejarun.store import StoredRun
from dejarun.store.records import RunState
from dejarun.trace.storage.summary import Summary

_PAGE, _LARGEST_PAGE = 50, 1000
_LONGEST_WAIT = 3600
_PAGING = ("limit", "before")
_MOST_BYTES = 64 * 1024
_DOUBLE_CLICK = timedelta(seconds=10)


class Change(Struct, forbid_unknown_fields=True):
    """The fields that every POST body may have."""

    by: str = ""  # by default, the user name that came with the token


class RunChange(Change):
    """A request to run a job. `after` is the newest run that its page showed."""

    after: int | None = None


class AlertChange(Change):
    """A change to an alert. `also` names more alerts, as ids separated by spaces."""

    also: str = ""


class SilenceChange(AlertChange):
    """A request to silence an alert for a time, or with `end`, to end its silence."""

    length: str = field(default="", name="for")
    reason: str | None = None
    end: bool = False


class AcceptChange(AlertChange):
    """A request to accept the `change` that the preview gave. `also` takes ID or ID:CHANGE."""

    change: str = ""


class MarkChange(Change):
    """A mark, with the keys of a row of `traces mark --from`."""

    reason: str = ""
    call: int | None = None
    match: str | list[str] | None = None
    expect: str | dict[str, Any] | list[dict[str, Any]] | None = None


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
    """The result of accepting a change."""

    done: list[str]
    accepted: list[AcceptanceView]


class Preview(Struct):
    """What accepting an alert would do."""

    change: str  # send this when accepting, so that no newer change is accepted
    findings: list[Finding]
    impact: Impact | None
    impact_detail: str | None
    effect: str
    file: str | None
    diff: str


class Marked(TraceDetail):
    """A marked trace, and how each eval will use it."""

    evals: list[Uptake] = []


class Api:
    """The API's handlers. A change raises ConfigError where its command would refuse.

    Changes that are not safe to repeat take turns, so a double click finds the first one done.
    """

    def __init__(self, reads: Reads, runs: RequestedRuns | None) -> None:
        self._reads, self._runs, self._turn = reads, runs, Lock()
        self._deployment, self._store, self._clock = reads.deployment, reads.store, reads.clock

    def routes(self) -> list[Route]:
        filters = ("q", "agent", "status", "tag", "since", "until")
        operations = [
            Operation("/api/jobs", self.jobs, _PAGING),
            Operation("/api/jobs/{name}/runs", self.start_run, ("wait",), Change),
            Operation("/api/runs/{id}", self.run),
            Operation("/api/alerts", self.alerts, ("all", *_PAGING)),
            Operation("/api/alerts/{id}/ack", self.ack, (), AlertChange),
            Operation("/api/alerts/{id}/silence", self.silence, (), SilenceChange),
            Operation("/api/alerts/{id}/accept", self.preview),
            Operation("/api/alerts/{id}/accept", self.accept, (), AcceptChange),
            Operation("/api/accepted/{id}/undo", self.undo, (), Change),
            Operation("/api/silences/{id}/end", self.end_silence, (), Change),
            Operation("/api/traces", self.traces, (*filters, *_PAGING)),
            Operation("/api/traces/{id}", self.trace),
            Operation("/api/traces/{id}/marks", self.mark, (), MarkChange),
            Operation("/api/traces/{id}/marks/{mark}/undo", self.unmark, (), Change),
            Operation("/api/reports", self.reports, _PAGING),
            Operation("/api/reports/{id}", self.report),
        ]

        def document(request: Request) -> Response:
            return as_json(openapi.document(operations, site_root(request)))

        routes = [
            Route(each.path, _endpoint(each), methods=["POST" if each.body else "GET"])
            for each in operations
        ]
        return [*routes, Route("/api/openapi.json", document), Route("/api", document)]

    def jobs(self, request: Request) -> Jobs:
        """The jobs, by name, each with its last finished run."""
        deployment, now = self._deployment(), self._clock()
        names, following = paged(sorted(deployment.jobs), str, *_paging(request))
        entries = []
        for job in map(deployment.job, names):
            runs = self._store.history(job.name, limit=1, finished=True, light=True)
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
        started = await run_in_threadpool(self._start, request.path_params["name"], change)
        if wait:
            await asyncio.wait([asyncio.wrap_future(started.ended)], timeout=wait)
        run = await run_in_threadpool(self._run, str(started.id))
        request.state.status = 200 if wait and run.state != "running" else 202
        return run

    def run_once(self, request: Request, change: RunChange) -> int:
        """Start a run and return its id. A double click gets the id of the first click's run."""
        with self._turn:
            for run in self._store.history(request.path_params["name"], limit=1, light=True):
                is_unseen = change.after is not None and run.id > change.after
                is_fresh = self._clock() - run.started < _DOUBLE_CLICK
                if run.state == "running" or (is_unseen and is_fresh):
                    return run.id
            return self._start(request.path_params["name"], change).id

    def alerts(self, request: Request) -> Overview:
        """Alerts, silences, messages and accepted changes, as `dejarun alerts list --json`."""
        everything = request.query_params.get("all", "0").lower() not in ("0", "false")
        shown = overview(self._store, self._deployment(), self._clock(), everything=everything)
        paging = _paging(request, _LARGEST_PAGE)
        shown.alerts, shown.next = paged(shown.alerts, lambda alert: alert.id, *paging)
        return shown

    def ack(self, request: Request, change: AlertChange) -> AlertView:
        """Acknowledge an alert."""
        for alert in self._open_alerts(request, change):
            oncall.acknowledge(self._store, self._deployment(), alert.id, self._clock(), change.by)
            _log("ack", subject(alert), change, alert=alert.id)
        return self._reads.alert(request.path_params["id"], resolved=True)

    def silence(self, request: Request, change: SilenceChange) -> AlertView:
        """Silence an alert, or end the silences that hold it back."""
        if change.end == bool(change.length):
            raise ConfigError('Say how long, as in {"for": "2h"}, or end it with {"end": true}.')
        if change.end:
            for each in (request.path_params["id"], *change.also.split()):
                self._end_silence(self._reads.alert(each, resolved=True).id, change)
        else:
            try:
                length = parse_duration(change.length)
            except ValueError as error:
                raise ConfigError(f"for: {error}") from None
            reason = change.reason and one_line(change.reason, 500)
            store, deployment, now = self._store, self._deployment(), self._clock()
            for alert in self._open_alerts(request, change):
                oncall.silence(store, deployment, alert.id, now, length, reason, change.by)
                _log("silence", subject(alert), change, alert=alert.id)
        return self._reads.alert(request.path_params["id"], resolved=True)

    def end_silence(self, request: Request, change: Change) -> Overview:
        """End a silence."""
        self._end_silence(request.path_params["id"], change)
        return self.alerts(request)

    def proposals(self, request: Request, change: AcceptChange) -> list[tuple[str, Proposal]]:
        """Return each named alert's id, with what accepting it would do."""
        named = [f"{request.path_params['id']}:{change.change}", *change.also.split()]
        found = []
        for prefix, _, changes in (each.partition(":") for each in named):
            alert, ids = self._reads.alert(prefix, resolved=True), changes.replace(",", " ").split()
            found += [(alert.id, each) for each in self._acceptor(change).propose(alert.id, ids)]
        return found

    def preview(self, request: Request) -> Preview:
        """What accepting an alert would change."""
        ((_, proposal),) = self.proposals(request, AcceptChange())
        one = proposal.acceptance
        shown = one.findings, one.impact, one.impact_detail
        return Preview(",".join(one.changes), *shown, proposal.effect, one.file, proposal.diff)

    def accept(self, request: Request, change: AcceptChange) -> Accepted:
        """Accept the change that an alert shows, so that it is expected from now on."""
        done = []
        with self._turn:
            for alert_id, proposal in self.proposals(request, change):
                made = self._acceptor(change).accept(proposal)
                done.append(made.acceptance)
                if not made.is_done:
                    _log("accept", subject(made.acceptance), change, alert=alert_id)
        return Accepted([*map(outcome, done)], [*map(AcceptanceView.of, done)])

    def undo(self, request: Request, change: Change) -> AcceptanceView:
        """Undo an accepted change. Its alert opens again."""
        known = oncall.by_id(self._store, request.path_params["id"], self._store.acceptances())
        with self._turn:
            undone = self._acceptor(change).undo(found(known, "No accepted change has that id.").id)
        _log("undo", subject(undone), change, acceptance=undone.id)
        return AcceptanceView.of(undone)

    def traces(self, request: Request) -> Traces:
        """Production traces, newest first, as `dejarun traces list --json`."""
        page, unreadable = self._reads.traces(request.query_params, _paging(request)[1])
        return Traces(page.traces, page.traces[-1].id if page.more else None, unreadable)

    def trace(self, request: Request) -> TraceDetail:
        """One trace, as `dejarun traces show --json`."""
        return trace_json(self._reads.trace(request.path_params["id"]))

    def mark(self, request: Request, change: MarkChange) -> Marked:
        """Mark a run as failed, and list the evals that will use it."""
        trace = self._reads.trace(self.add_mark(request, change))
        return Marked(**asdict(trace_json(trace)), evals=self._reads.uptake(trace, rehearse=True))

    def add_mark(self, request: Request, change: MarkChange) -> str:
        """Mark a run, and return its whole id."""
        traces, whole_id = (
            self._reads.lookup(),
            self._reads.trace(request.path_params["id"]).header.id,
        )
        try:
            label = mark.label_of(asdict(change) | {"id": whole_id})
            with self._turn:
                mark.mark(traces, traces.with_id(whole_id), label, known_tools=True)
        except TraceError as error:
            raise ConfigError(str(error)) from None
        _log("mark", whole_id, change, call=change.call)
        return whole_id

    def unmark(self, request: Request, change: Change) -> TraceDetail:
        """Take back one mark."""
        ids = request.path_params
        whole_id = self._reads.trace(ids["id"]).header.id
        with self._turn:
            mark.undo(self._reads.lookup().with_id(whole_id), ids["mark"], change.by)
        _log("unmark", whole_id, change, mark=ids["mark"])
        return self.trace(request)

    def reports(self, request: Request) -> Reports:
        """Past reports, newest first."""
        return Reports(*self._reads.reports(*_paging(request)))

    def report(self, request: Request) -> DriftReport:
        """One report, as `dejarun report --json`."""
        return read_report(self._reads.report(request.path_params["id"]), DriftReport)

    def _run(self, run_id: str) -> RunView:
        view = _run_view(self._reads.run(run_id))
        view.trials = self._store.trials(view.id)
        return view

    def _start(self, name: str, change: Change) -> StartedRun:
        try:
            self._deployment().job(name)
            if self._runs is None:
                raise Busy("No daemon runs behind these pages.")
            started = self._runs.start(name)
        except (ConfigError, Busy) as error:
            raise HTTPException(409 if isinstance(error, Busy) else 404, str(error)) from None
        _log("run", name, change, run=started.id)
        return started

    def _end_silence(self, target: str, change: Change) -> None:
        deployment, now = self._deployment(), self._clock()
        for one in oncall.end_silence(self._store, deployment, target, now, change.by):
            _log("unsilence", subject(one), change, alert=one.incident)

    def _acceptor(self, change: Change) -> Acceptor:
        return Acceptor(self._store, self._deployment(), self._clock(), change.by)

    def _open_alerts(self, request: Request, change: AlertChange) -> list[AlertView]:
        """The named alerts that are still open. One of a group may have been resolved meanwhile."""
        alerts = []
        for each in (request.path_params["id"], *change.also.split()):
            with suppress(HTTPException):
                alerts.append(self._reads.alert(each))
        return alerts or [self._reads.alert(request.path_params["id"])]  # this raises the 404


async def read_change(request: Request, kind: type[Change]) -> Change:
    """Read the body as JSON or as a form. A form's empty fields count as left out."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_BYTES:
            raise HTTPException(413, f"A body may hold {_MOST_BYTES // 1024} KiB at most.")
    try:
        # `curl -d` sends JSON with a form's content type.
        is_json = "json" in request.headers.get("content-type", "")
        is_json |= body.lstrip().startswith((b"{", b"["))
        given = json.loads(body) if is_json and body.strip() else dict(parse_qsl(body.decode()))
        change = msgspec.convert(given, kind, strict=False)
    except (ValueError, RecursionError) as error:
        keys = ", ".join(kind.__struct_encode_fields__)
        raise HTTPException(400, f"The body cannot be used: {error}. It takes {keys}.") from None
    tokens = request.app.state.tokens
    # Redaction knows the configuration's tokens, but not the one that the daemon made.
    if isinstance(change, SilenceChange | MarkChange) and change.reason and tokens.linked:
        change.reason = change.reason.replace(tokens.linked, "(the token)")
    name = tokens.harmless(change.by) or request.state.visitor.name
    change.by = one_line(name, 100) or "admin"
    return change


def site_root(request: Request) -> str:
    """The relative path to the site's root, since a proxy may serve it under a path of its own."""
    depth: int = request.scope["path"].count("/")
    return "." + "/.." * (depth - 1)


def _log(action: str, target: str, change: Change, **fields: Any) -> None:
    by = change.by
    log("changed", f"{by}: {action} {target}.", action=action, target=target, by=by, **fields)


def as_json(value: object, status: int = 200) -> Response:
    return Response(json.dumps(msgspec.to_builtins(value)), status, media_type="application/json")


def _endpoint(operation: Operation) -> Callable[[Request], Awaitable[Response]]:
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
    limit = _number(request, "limit", size, 1, _LARGEST_PAGE)
    return request.query_params.get("before"), int(limit)


def _number(request: Request, key: str, default: float, least: float, most: float) -> float:
    with suppress(ValueError):
        if least <= (number := float(request.query_params.get(key) or default)) <= most:
            return number
    raise HTTPException(400, f"{key}: give a number from {least} to {most}.")
