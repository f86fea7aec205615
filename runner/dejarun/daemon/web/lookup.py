"""From the ids in a URL to traces. No part of a request ever becomes part of a path."""

from contextlib import suppress

from starlette.exceptions import HTTPException

from dejarun.config.cases import trace_cases
from dejarun.errors import TraceError
from dejarun.operations.lookup import TraceLookup
from dejarun.report.html import case_id
from dejarun.results import TrialResult
from dejarun.store import StoredRun
from dejarun.trace import storage
from dejarun.trace.events import Trace


class RunTraces(TraceLookup):
    """Also finds the traces behind a run's cases and trials."""

    def by_id(self, trace_id: str) -> Trace:
        with suppress(TraceError):
            return self.read(self.with_id(trace_id)[0])
        raise HTTPException(404, "No single trace has that id. Retention may have removed it.")

    def of_trial(self, trial: TrialResult) -> Trace | None:
        if trial.trace:
            with suppress(TraceError):
                return storage.read(trial.trace)
        return None

    def of_case(self, run: StoredRun, wanted: str) -> Trace | None:
        cases = run.result.cases if run.result else []
        named = [(case.name, case.trace) for case in cases]
        # A run that was killed has trials and no cases.
        if (job := self.deployment.jobs.get(run.job)) and job.is_suite:
            named += [(name, str(path)) for name, path, _ in trace_cases(job)]
        for name, location in named:
            if location and case_id(name) == wanted:
                with suppress(TraceError):
                    return storage.read(location)
        return None

    def original(self, run: StoredRun, wanted: str, trial: Trace) -> Trace | None:
        if (found := self.of_case(run, wanted)) is None and trial.header.origin:
            with suppress(TraceError):
                return storage.read(self.folder.find(trial.header.origin))
        return found
