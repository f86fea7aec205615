"""The pages and their forms. No page is async, so a slow one holds up no other."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from dejarun.alerts.oncall import by_cause, overview, views
from dejarun.canary.cases import cases_of
from dejarun.canary.redaction import CaseRedactor
from dejarun.common.diff import describe_changes
from dejarun.common.durations import format_duration, format_ms
from dejarun.common.results import WORST_FIRST, TrialResult
from dejarun.common.text import shorten
from dejarun.config.deployment import DeploymentRedactor, trace_cases
from dejarun.daemon.web.access import is_api_path
from dejarun.daemon.web.api import (
    AcceptChange,
    Accepted,
    AlertChange,
    Api,
    Change,
    MarkChange,
    RunChange,
    SilenceChange,
    as_json,
    read_change,
    site_root,
)
from dejarun.daemon.web.reads import STATUSES, Reads, found, paged
from dejarun.errors import BucketError, ConfigError, TraceError
from dejarun.operations.traces import failures
from dejarun.report import read_report
from dejarun.report.builder import Period, build, outcome
from dejarun.report.html import environment, report_context
from dejarun.report.model import DriftReport
from dejarun.report.wording import case_id, segment
from dejarun.store import StoredRun, StoreError
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.trace.storage import marks
from dejarun.trace.storage.folder import is_url
from dejarun.trace.storage.summary import Summary
from dejarun.trace.timeline import align, timeline

_PER_PAGE = 50
_RECENT = timedelta(days=7)
_LONGEST_VALUE = 20_000
_MEDIA_TYPES = {"html": "text/html", "md": "text/plain", "json": "application/json"}
_PERIODS = {"": "all that is kept", "1d": "24 hours", "7d": "7 days", "30d": "30 days"}
_HELPERS = {
    "wanted": marks.wanted,
    "is_kept": lambda location: is_url(location) or os.path.exists(location),
    "outcome": outcome,
    "describe_changes": describe_changes,
    "duration": format_duration,
    "took": format_ms,
    "in_full": lambda value: shorten(
        json.dumps(value, indent=2, ensure_ascii=False), _LONGEST_VALUE
    ),
}


class Pages:
    """The HTML pages."""

    def __init__(self, reads: Reads, api: Api, problems: Callable[[], list[str]]) -> None:
        self._reads, self._api, self._problems = reads, api, problems
        self._deployment, self._store, self._clock = reads.deployment, reads.store, reads.clock

    def routes(self) -> list[Route]:
        api = self._api
        return [
            _form("/alerts/{id}/ack", AlertChange, api.ack, "alerts#alert-{0.id}".format),
            _form("/alerts/{id}/silence", SilenceChange, api.silence, "alerts#alert-{0.id}".format),
            _form("/silences/{id}/end", Change, api.end_silence, lambda ended: "alerts"),
            _form("/alerts/{id}/accept", AcceptChange, api.accept, _to_accepted),
            _form("/accepted/{id}/undo", Change, api.undo, lambda undone: "alerts"),
            _form("/jobs/{name}/runs", RunChange, api.run_once, "runs/{}".format),
            _form("/traces/{id}/marks", MarkChange, api.add_mark, _to_marks, self._mark_again),
            _form("/traces/{id}/marks/{mark}/undo", Change, api.unmark, lambda x: _to_marks(x.id)),
            Route("/", self.status),
            Route("/sign-in", lambda request: RedirectResponse("./", 303)),
            Route("/jobs/{name}", self.job),
            Route("/jobs/{name}/cases/{case}", self.case),
            Route("/runs/{run}", self.run),
            Route("/runs/{run}/cases/{case}", self.case),
            Route("/runs/{run}/cases/{case}/trials/{number}", self.trial),
            Route("/alerts", self.alerts),
            Route("/alerts/{id}/accept", self.accept),
            Route("/failures", self.failures),
            Route("/traces", self.traces),
            Route("/traces/{id}", self.trace),
            Route("/reports", self.reports),
            Route("/reports/{id}.{suffix}", self.report_file),
            Route("/reports/{id}", self.report),
        ]

    def status(self, request: Request) -> Response:
        deployment, now = self._deployment(), self._clock()
        troubles = [self._without_secrets(problem) for problem in self._problems()]
        period = Period.last_day(now)
        report, _ = build(deployment, self._store, now, period, nights=7, troubles=troubles)
        return self._page(request, "status", **report_context(report, live=True))

    def job(self, request: Request) -> Response:
        deployment, now, name = self._deployment(), self._clock(), request.path_params["name"]
        if name not in deployment.jobs and name not in self._store.jobs():
            raise HTTPException(404, "There is no job of that name.")
        before = request.query_params.get("before")
        older = self._reads.run(before).started if before else None
        runs = self._store.history(name, limit=_PER_PAGE + 1, before=older, ad_hoc=True)
        report, _ = build(deployment, self._store, now, Period.last_day(now), only=name)
        return self._page(
            request,
            "job",
            **report_context(report, live=True),
            name=name,
            requests=self._requests(name),
            runs=runs[:_PER_PAGE],
            more=len(runs) > _PER_PAGE,
            newest=older is None,
        )

    def run(self, request: Request) -> Response:
        run = self._reads.run(request.path_params["run"])
        trials: dict[str, list[TrialResult]] = defaultdict(list)
        for trial in self._store.trials(run.id):
            trials[trial.case].append(trial)
        cases = run.result.cases if run.result else []
        cases = sorted(cases, key=lambda case: (WORST_FIRST.index(case.status), not case.findings))
        return self._page(request, "run", run=run, cases=cases, trials=dict(trials))

    def case(self, request: Request) -> Response:
        """Show a case's trace, from one run or from the job as it is now."""
        ids = request.path_params
        run = self._reads.run(ids["run"]) if "run" in ids else None
        trace = self._case_trace(run.job if run else ids["name"], run, ids["case"])
        trace = found(trace, "This case's trace is no longer there, or cannot be read.")
        return self._trace_page(request, trace)

    def trial(self, request: Request) -> Response:
        run = self._reads.run(request.path_params["run"])
        wanted = request.path_params["case"], request.path_params["number"]
        trials = (
            t for t in self._store.trials(run.id) if (case_id(t.case), str(t.number)) == wanted
        )
        trial = found(next(trials, None), "This run has no such trial.")
        trace = _first_readable([trial.trace])
        original = trace and self._case_trace(run.job, run, wanted[0])
        if trace and trace.header.origin and not original:
            with suppress(TraceError):
                original = storage.read(self._reads.lookup().folder.find(trace.header.origin))
        shown: dict[str, object] = {"wrong": {f.call: f.message for f in trial.findings if f.call}}
        if trace:
            shown |= {"pairs": align(original, trace)} if original else {"steps": timeline(trace)}
        return self._page(
            request, "trial", run=run, trial=trial, trace=trace, original=original, **shown
        )

    def alerts(self, request: Request) -> Response:
        deployment, now = self._deployment(), self._clock()
        resolved = self._store.resolved_incidents(now - _RECENT)
        resolved.sort(key=lambda one: one.resolved or now, reverse=True)
        shown = overview(self._store, deployment, now)
        return self._page(
            request,
            "alerts",
            overview=shown,
            groups=by_cause(shown.alerts),
            resolved=views(resolved[:_PER_PAGE], [], deployment, self._store.acceptances()),
        )

    def accept(self, request: Request) -> Response:
        """Show what accepting would change, and ask for confirmation."""
        query = request.query_params
        asked = AcceptChange(also=query.get("also", ""), change=query.get("change", ""))
        try:
            proposals = self._api.proposals(request, asked)
        except ConfigError as error:
            raise HTTPException(409, str(error)) from None
        return self._page(request, "accept", proposals=proposals)

    def traces(self, request: Request) -> Response:
        page, unreadable = self._reads.traces(request.query_params, _PER_PAGE)
        filters = [(k, v) for k, v in request.query_params.multi_items() if v and k != "before"]
        return self._page(
            request,
            "traces",
            page=page,
            unreadable=len(unreadable),
            agents=self._reads.lookup().folder.agents(),
            statuses=list(STATUSES),
            filters=dict(filters),
            older=urlencode([*filters, ("before", page.traces[-1].id)]) if page.more else None,
        )

    def trace(self, request: Request) -> Response:
        return self._trace_page(request, self._reads.trace(request.path_params["id"]))

    def _trace_page(
        self, request: Request, trace: Trace, typed: MarkChange | None = None, error: str = ""
    ) -> Response:
        return self._page(
            request,
            "trace",
            trace=trace,
            steps=timeline(trace),
            uptake=self._reads.uptake(trace),
            typed=typed or MarkChange(),
            error=self._without_secrets(error),
        )

    def _mark_again(self, request: Request, typed: MarkChange, error: str) -> Response:
        page = self._trace_page(request, self._reads.trace(request.path_params["id"]), typed, error)
        page.status_code = 400
        return page

    def _case_trace(self, name: str, run: StoredRun | None, wanted: str) -> Trace | None:
        named = [
            (case.name, case.trace) for case in (run.result.cases if run and run.result else ())
        ]
        # A run that was killed has trials and no cases.
        if (job := self._deployment().jobs.get(name)) and job.is_suite:
            named += [(case, str(path)) for case, path, _ in trace_cases(job)]
        return _first_readable(location for case, location in named if case_id(case) == wanted)

    def failures(self, request: Request) -> Response:
        """Show every group of failed runs, or with `group` that one and its runs."""
        traces, query = self._reads.lookup(), request.query_params
        filters = {key: query[key] for key in ("since", "agent") if query.get(key)}
        since = filters.get("since", "")
        earliest = self._reads.moment(query, "since")
        groups = failures(
            traces, self._store, filters.get("agent"), earliest, inputs="group" in query
        )
        unreadable, runs, older = len(traces.folder.unreadable), list[Summary](), None
        if wanted := query.get("group"):
            groups = [each for each in groups if each[0].id == wanted]
            members = found(next(iter(groups), None), "That group has no run any more.")[1]
            runs, following = paged(members, lambda row: row.id, query.get("before"), _PER_PAGE)
            older = following and urlencode(filters | {"group": wanted, "before": following})
        return self._page(
            request,
            "failures",
            groups=[group for group, _ in groups],
            runs=runs,
            older=older,
            filters=filters,
            periods=_PERIODS | {since: _PERIODS.get(since, f"since {since}")},
            agents=traces.folder.agents(),
            unreadable=unreadable,
        )

    def reports(self, request: Request) -> Response:
        entries, older = self._reads.reports(request.query_params.get("before"), _PER_PAGE)
        return self._page(request, "reports", entries=entries, older=older)

    def report(self, request: Request) -> Response:
        report = read_report(self._reads.report(name := request.path_params["id"]), DriftReport)
        return self._page(request, "past", **report_context(report, live=True), name=name)

    def report_file(self, request: Request) -> Response:
        name, suffix = request.path_params["id"], request.path_params["suffix"]
        media_type = found(_MEDIA_TYPES.get(suffix), "There is no such report.")
        data = self._reads.report(name, suffix).read_bytes()
        saving = {"Content-Disposition": f'attachment; filename="dejarun-{name}.{suffix}"'}
        return Response(data, headers=saving, media_type=media_type)

    def failure(self, request: Request, error: Exception) -> Response:
        code, text = 503 if isinstance(error, StoreError | BucketError) else 500, str(error)
        if isinstance(error, HTTPException):
            code, text = error.status_code, error.detail
        elif isinstance(error, ConfigError) and request.method == "POST":
            code = 400
        if is_api_path(request.scope["path"]):
            page = as_json({"error": self._without_secrets(text)})
        else:
            page = self._page(request, "failure", code=code, text=self._without_secrets(text))
        page.status_code = code
        page.headers.update(getattr(error, "headers", None) or {})
        return page

    def _requests(self, name: str) -> dict[str, str]:
        """Describe the current request of each case of a canary."""
        deployment = self._deployment()
        if (job := deployment.jobs.get(name)) is None or job.is_suite:
            return {}
        return {
            case.name: CaseRedactor(case, deployment).text(case.described) for case in cases_of(job)
        }

    def _without_secrets(self, text: str) -> str:
        return DeploymentRedactor(self._deployment()).text(text)

    def _page(self, request: Request, template: str, /, **context: Any) -> Response:
        deployment = self._deployment()
        shared = {"zone": deployment.zone, "site": site_root(request), "live": True}
        visitor = request.state.visitor
        shared |= {"visitor": visitor, "can_change": visitor.can_change}
        shared["changes_are_on"] = bool(request.app.state.tokens.admin)
        page = environment(__package__).get_template(f"{template}.html")
        return HTMLResponse(page.render(_HELPERS | shared | context).encode(errors="replace"))


def _form(
    path: str,
    kind: type[Change],
    act: Callable[..., Any],
    then: Callable[[Any], str],
    refused: Callable[[Request, Any, str], Response] | None = None,
) -> Route:
    """Build a form's route, which makes the change and redirects to the page that shows it."""

    def respond(request: Request, change: Change) -> Response:
        try:
            result = act(request, change)
        except ConfigError as error:
            if refused is None:
                raise
            return refused(request, change, str(error))
        return RedirectResponse(f"{site_root(request)}/{then(result)}", 303)

    async def endpoint(request: Request) -> Response:
        return await run_in_threadpool(respond, request, await read_change(request, kind))

    return Route(path, endpoint, methods=["POST"])


def _first_readable(locations: Iterable[str | None]) -> Trace | None:
    for location in filter(None, locations):
        with suppress(TraceError):
            return storage.read(location)
    return None


def _to_accepted(made: Accepted) -> str:
    return f"alerts#accepted-{made.accepted[-1].id}"


def _to_marks(trace_id: str) -> str:
    return f"traces/{segment(trace_id)}#marks"
