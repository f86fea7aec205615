"""One method a page. None is async, so a slow one holds up no other."""

import json
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, get_args

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from dejarun.config import Deployment
from dejarun.config.secrets import DeploymentRedactor
from dejarun.context import Clock
from dejarun.daemon.web.lookup import RunTraces, case_id
from dejarun.diff import describe_changes
from dejarun.durations import format_duration
from dejarun.errors import ConfigError
from dejarun.report.archive import Archive, Heading, read_report
from dejarun.report.builder import ReportBuilder, outcome
from dejarun.report.html import environment, report_context
from dejarun.report.model import DriftReport
from dejarun.report.period import Period
from dejarun.results import WORST_FIRST, TrialResult
from dejarun.store import Store, StoredRun, StoreError
from dejarun.text import shorten
from dejarun.trace.events import RunStatus
from dejarun.trace.view.timeline import align, timeline

T = TypeVar("T")

_PER_PAGE = 50
_STATUS_NIGHTS = 7
_LONGEST_VALUE = 20_000
_MEDIA_TYPES = {"html": "text/html", "md": "text/plain", "json": "application/json"}
_HELPERS = {
    "case_id": case_id,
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

    def __init__(
        self,
        deployment: Callable[[], Deployment],
        store: Store,
        clock: Clock,
        problems: Callable[[], list[str]],
    ) -> None:
        self._deployment, self._store = deployment, store
        self._clock, self._problems = clock, problems

    def routes(self) -> list[Route]:
        return [
            Route("/", self.status),
            Route("/jobs/{name}", self.job),
            Route("/runs/{run}", self.run),
            Route("/runs/{run}/cases/{case}", self.case),
            Route("/runs/{run}/cases/{case}/trials/{number}", self.trial),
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
        older = self._run(before).started if before else None
        runs = self._store.history(name, limit=_PER_PAGE + 1, before=older, ad_hoc=True)
        builder = ReportBuilder(deployment, self._store, now, Period.last_day(now), only=name)
        return self._page(
            request,
            "job",
            **report_context(builder.report),
            name=name,
            runs=runs[:_PER_PAGE],
            more=len(runs) > _PER_PAGE,
            newest=older is None,
        )

    def run(self, request: Request) -> Response:
        run = self._run(request.path_params["run"])
        trials: dict[str, list[TrialResult]] = defaultdict(list)
        for trial in self._store.trials(run.id):
            trials[trial.case].append(trial)
        cases = run.result.cases if run.result else []
        cases = sorted(cases, key=lambda case: (WORST_FIRST.index(case.status), not case.findings))
        return self._page(request, "run", run=run, cases=cases, trials=dict(trials))

    def case(self, request: Request) -> Response:
        run = self._run(request.path_params["run"])
        trace = RunTraces(self._deployment()).of_case(run, request.path_params["case"])
        trace = _found(trace, "This case's trace is no longer there, or cannot be read.")
        return self._page(request, "trace", trace=trace, steps=timeline(trace))

    def trial(self, request: Request) -> Response:
        run = self._run(request.path_params["run"])
        wanted = request.path_params["case"], request.path_params["number"]
        trials = (
            t for t in self._store.trials(run.id) if (case_id(t.case), str(t.number)) == wanted
        )
        trial = _found(next(trials, None), "This run has no such trial.")
        traces = RunTraces(self._deployment())
        trace = traces.of_trial(trial)
        original = traces.original(run, wanted[0], trace)
        shown = {"pairs": align(original, trace)} if original else {"steps": timeline(trace)}
        return self._page(
            request, "trial", run=run, trial=trial, trace=trace, original=original, **shown
        )

    def traces(self, request: Request) -> Response:
        statuses = {status: status for status in get_args(RunStatus)}
        status = statuses.get(request.query_params.get("status"))
        folder = RunTraces(self._deployment()).folder
        page = folder.page(status, request.query_params.get("before"), _PER_PAGE)
        return self._page(
            request,
            "traces",
            traces=page.traces,
            more=page.more,
            count=page.total,
            unreadable=len(folder.unreadable),
            statuses=list(statuses),
            chosen=status,
        )

    def trace(self, request: Request) -> Response:
        trace = RunTraces(self._deployment()).by_id(request.path_params["id"])
        return self._page(request, "trace", trace=trace, steps=timeline(trace))

    def reports(self, request: Request) -> Response:
        archive = Archive(self._deployment())
        ids, before = archive.ids(), request.query_params.get("before")
        start = ids.index(before) + 1 if before in ids else 0
        covers: dict[str, Heading | str] = {}
        for name in ids[start : start + _PER_PAGE]:
            try:
                covers[name] = read_report(archive.folder / f"{name}.json", Heading)
            except ConfigError as error:
                covers[name] = str(error)
        return self._page(request, "reports", covers=covers, more=len(ids) > start + _PER_PAGE)

    def report(self, request: Request) -> Response:
        name = request.path_params["id"]
        file = _found(Archive(self._deployment()).file(name, "json"), "There is no such report.")
        return self._page(
            request, "past", **report_context(read_report(file, DriftReport)), name=name
        )

    def report_file(self, request: Request) -> Response:
        name, suffix = request.path_params["id"], request.path_params["suffix"]
        file = Archive(self._deployment()).file(name, suffix) if suffix in _MEDIA_TYPES else None
        data = _found(file, "There is no such report.").read_bytes()
        return Response(data, media_type=_MEDIA_TYPES[suffix])

    def failure(self, request: Request, error: Exception) -> Response:
        code, text = 503 if isinstance(error, StoreError) else 500, str(error)
        if isinstance(error, HTTPException):
            code, text = error.status_code, error.detail
        page = self._page(request, "failure", code=code, text=self._without_secrets(text))
        page.status_code = code
        if code == 405:
            page.headers["Allow"] = "GET, HEAD"
        return page

    def _run(self, text: str) -> StoredRun:
        is_id = text.isascii() and text.isdigit() and len(text) < 20
        run = self._store.run(int(text)) if is_id else None
        return _found(run, "There is no such run. Retention may have removed it.")

    def _without_secrets(self, text: str) -> str:
        return DeploymentRedactor(self._deployment()).text(text)

    def _page(self, request: Request, template: str, /, **context: Any) -> Response:
        # Links are relative, since a proxy may serve the pages under a path of its own.
        up = "/.." * (request.scope["path"].count("/") - 1)
        shared = {"zone": self._deployment().zone, "site": f".{up}", "live": True}
        page = environment(__package__).get_template(f"{template}.html")
        return HTMLResponse(page.render(_HELPERS | shared | context).encode(errors="replace"))


def _found(value: T | None, otherwise: str) -> T:
    if value is None:
        raise HTTPException(404, otherwise)
    return value
