"""From the ids in a URL to traces. No part of a request ever becomes part of a path."""

import hashlib
from contextlib import suppress

from starlette.exceptions import HTTPException

from dejarun.config import Deployment
from dejarun.config.cases import trace_cases
from dejarun.errors import TraceError
from dejarun.results import TrialResult
from dejarun.store import StoredRun
from dejarun.trace.events import Trace
from dejarun.trace.storage.folder import TraceFolder, trial_folder


def case_id(name: str) -> str:
    """A case is often named by its trace's path, which has no place in a URL."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]


class Traces:
    def __init__(self, deployment: Deployment) -> None:
        self._jobs = deployment.jobs
        self.production = TraceFolder(deployment.settings.traces.dir)
        self._trials = trial_folder(deployment.settings.traces.dir, deployment.settings.state)

    def by_id(self, trace_id: str) -> Trace:
        for folder in (self.production, self._trials):
            try:
                location = folder.find(trace_id)
            except TraceError:
                continue
            return folder.read(location)
        raise HTTPException(404, "No single trace has that id. Retention may have removed it.")

    def of_trial(self, trial: TrialResult) -> Trace:
        if trial.trace:
            with suppress(TraceError):
                return self._trials.read(trial.trace)
        raise HTTPException(404, "This trial's trace is not kept. Retention may have removed it.")

    def of_case(self, run: StoredRun, wanted: str) -> Trace | None:
        cases = run.result.cases if run.result else []
        named = [(case.name, case.trace) for case in cases]
        # A run that was killed has trials and no cases.
        if (job := self._jobs.get(run.job)) and job.kind != "canary":
            named += [(name, str(path)) for name, path, _ in trace_cases(job)]
        for name, location in named:
            if location and case_id(name) == wanted:
                with suppress(TraceError):
                    return self.production.read(location)
        return None

    def original(self, run: StoredRun, wanted: str, trial: Trace) -> Trace | None:
        if (found := self.of_case(run, wanted)) is None and trial.header.origin:
            with suppress(TraceError):
                return self.production.read(self.production.find(trial.header.origin))
        return found
