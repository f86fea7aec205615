"""One method a page. None is async, so a slow one holds up no other."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from dejarun.alerts.overview import overview, views
from dejarun.canary.cases import cases_of
from dejarun.canary.redaction import CaseRedactor
from dejarun.config.secrets import DeploymentRedactor
from dejarun.daemon.web.access import Tokens, is_api_path
from dejarun.daemon.web.api import as_json
from dejarun.daemon.web.lookup import RunTraces
from dejarun.daemon.web.reads import STATUSES, Reads, found
from dejarun.diff import describe_changes
from dejarun.durations import format_duration
from dejarun.errors import BucketError, ConfigError
from dejarun.operations.failures import failures
from dejarun.report.archive import Archive, read_report
from dejarun.report.builder import ReportBuilder, outcome
from dejarun.report.html import case_id, environment, report_context
from dejarun.report.model import DriftReport
from dejarun.report.period import Period
from dejarun.results import WORST_FIRST, TrialResult
from dejarun.store import StoreError
from dejarun.text import shorten
from dejarun.trace.events import Trace
from dejarun.trace.storage.location import is_url
from dejarun.trace.view.timeline import align, timeline

_PER_PAGE = 50
_STATUS_NIGHTS = 7
_RECENT = timedelta(days=7)
_LONGEST_VALUE = 20_000
_MEDIA_TYPES = {"html": "text/html", "md": "text/plain", "json": "application/json"}
_HELPERS = {
    "is_kept": lambda location: is_url(location) or os.path.exists(location),
    "outcome": outcome,
    "describe_changes": describe_changes,
    "duration": format_duration,
    "took": lambda ms: format_duration(timedelta(milliseconds=ms)),
    "in_full": lambda value: shorten(
        json.dumps(value, indent=2, ensure_ascii=False), _LONGEST_VALUE
    ),
}


class Pages:
    """The HTML pages."""

    def __init__(self, reads: Reads, tokens: Tokens, problems: Callable[[], list[str]]) -> None:
        self._reads, self._tokens, self._problems = reads, tokens, problems
        self._deployment, self._store, self._clock = reads.deployment, reads.store, reads.clock

    def routes(self) -> list[Route]:
        return [
            Route("/", self.status),
            Route("/sign-in", lambda request: RedirectResponse("./", 303)),
            Route("/jobs/{name}", self.job),
            Route("/runs/{run}", self.run),
            Route("/runs/{run}/cases/{case}", self.case),
            Route("/runs/{run}/cases/{case}/trials/{number}", self.trial),
            Route("/alerts", self.alerts),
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
        builder = ReportBuilder(
            deployment, self._store, now, period, nights=_STATUS_NIGHTS, troubles=troubles
        )
        return self._page(request, "status", **report_context(builder.report))

    def job(self, request: Request) -> Response:
        deployment, now, name = self._deployment(), self._clock(), request.path_params["name"]
        if name not in deployment.jobs and name not in self._store.jobs():
            raise HTTPException(404, "There is no job of that name.")
        before = request.query_params.get("before")
        older = self._reads.run(before).started if before else None
        runs = self._store.history(name, limit=_PER_PAGE + 1, before=older, ad_hoc=True)
        builder = ReportBuilder(deployment, self._store, now, Period.last_day(now), only=name)
        return self._page(
            request,
            "job",
            **report_context(builder.report),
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
        return self._page(
            request,
            "run",
            run=run,
            cases=cases,
            trials=dict(trials),
            requests=self._requests(run.job),
        )

    def case(self, request: Request) -> Response:
        run = self._reads.run(request.path_params["run"])
        trace = RunTraces(self._deployment()).of_case(run, request.path_params["case"])
        trace = found(trace, "This case's trace is no longer there, or cannot be read.")
        return self._trace_page(request, trace)

    def trial(self, request: Request) -> Response:
        run = self._reads.run(request.path_params["run"])
        wanted = request.path_params["case"], request.path_params["number"]
        trials = (
            t for t in self._store.trials(run.id) if (case_id(t.case), str(t.number)) == wanted
        )
        trial = found(next(trials, None), "This run has no such trial.")
        traces = RunTraces(self._deployment())
        trace = traces.of_trial(trial)
        original = trace and traces.original(run, wanted[0], trace)
        shown: dict[str, object] = {}
        if trace:
            shown = {"pairs": align(original, trace)} if original else {"steps": timeline(trace)}
        return self._page(
            request, "trial", run=run, trial=trial, trace=trace, original=original, **shown
        )

    def alerts(self, request: Request) -> Response:
        deployment, now = self._deployment(), self._clock()
        resolved = self._store.resolved_incidents(now - _RECENT)
        resolved.sort(key=lambda one: one.resolved or now, reverse=True)
        return self._page(
            request,
            "alerts",
            overview=overview(self._store, deployment, now),
            resolved=views(resolved[:_PER_PAGE], [], deployment),
        )

    def traces(self, request: Request) -> Response:
        page, unreadable = self._reads.traces(request.query_params, _PER_PAGE)
        filters = [(k, v) for k, v in request.query_params.multi_items() if v and k != "before"]
        return self._page(
            request,
            "traces",
            page=page,
            unreadable=len(unreadable),
            agents=RunTraces(self._deployment()).folder.agents(),
            statuses=list(STATUSES),
            filters=dict(filters),
            older=urlencode([*filters, ("before", page.traces[-1].id)]) if page.more else None,
        )

    def trace(self, request: Request) -> Response:
        return self._trace_page(
            request, RunTraces(self._deployment()).by_id(request.path_params["id"])
        )

    def _trace_page(self, request: Request, trace: Trace) -> Response:
        seeded = [
            job.name for job in self._deployment().suite_jobs if getattr(job.spec, "seed", None)
        ]
        return self._page(request, "trace", trace=trace, steps=timeline(trace), seeded=seeded)

    def failures(self, request: Request) -> Response:
        traces, query = RunTraces(self._deployment()), request.query_params
        groups = failures(
            traces, self._store, query.get("agent") or None, self._reads.moment(query, "since")
        )
        return self._page(
            request, "failures", groups=groups, unreadable=len(traces.folder.unreadable)
        )

    def reports(self, request: Request) -> Response:
        covers, more = self._reads.reports(request.query_params.get("before"), _PER_PAGE)
        return self._page(request, "reports", covers=covers, more=more)

    def report(self, request: Request) -> Response:
        name = request.path_params["id"]
        file = found(Archive(self._deployment()).file(name, "json"), "There is no such report.")
        return self._page(
            request, "past", **report_context(read_report(file, DriftReport)), name=name
        )

    def report_file(self, request: Request) -> Response:
        name, suffix = request.path_params["id"], request.path_params["suffix"]
        file = Archive(self._deployment()).file(name, suffix) if suffix in _MEDIA_TYPES else None
        data = found(file, "There is no such report.").read_bytes()
        saving = {"Content-Disposition": f'attachment; filename="dejarun-{name}.{suffix}"'}
        return Response(data, headers=saving, media_type=_MEDIA_TYPES[suffix])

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
        """What each case of a canary asks for."""
        deployment = self._deployment()
        if (job := deployment.jobs.get(name)) is None or job.is_suite:
            return {}
        return {
            case.name: CaseRedactor(case, deployment).text(case.described) for case in cases_of(job)
        }

    def _without_secrets(self, text: str) -> str:
        return DeploymentRedactor(self._deployment()).text(text)

    def _page(self, request: Request, template: str, /, **context: Any) -> Response:
        # Links are relative, since a proxy may serve the pages under a path of its own.
        up = "/.." * (request.scope["path"].count("/") - 1)
        deployment = self._deployment()
        shared = {"zone": deployment.zone, "site": f".{up}", "live": True}
        visitor = request.state.visitor
        shared |= {"visitor": visitor, "can_change": visitor.can_change}
        shared["changes_are_on"] = bool(self._tokens.admin)
        page = environment(__package__).get_template(f"{template}.html")
        return HTMLResponse(page.render(_HELPERS | shared | context).encode(errors="replace"))
