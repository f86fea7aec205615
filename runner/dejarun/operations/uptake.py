"""Which evals will take up a failed run, found by choosing their cases as a run would."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from dejarun.config import Deployment, Job
from dejarun.context import JobContext
from dejarun.durations import format_duration
from dejarun.errors import DejarunError
from dejarun.evals import notes
from dejarun.evals.cases.prepare import PreparedCase, listed_cases
from dejarun.evals.cases.seeding import failure_name
from dejarun.evals.suite import cases_of
from dejarun.evals.trials import open_trial_runner
from dejarun.results import Finding
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.workers.local.pool import LocalWorkers

# By job file, its `agent` and its last run. Learning a name means importing the agent.
_agent_names: dict[tuple[object, ...], str] = {}


class Uptake(Struct):
    """Whether one eval will check a failed run, and if not, why."""

    job: str | None  # None where no eval could
    checks: bool
    message: str


NO_EVAL = Uptake(None, False, 'No eval takes it up. Add "seed: {}" to an eval of this agent.')


class Evals:
    """The cases that a deployment's evals would have if they ran now."""

    def __init__(self, deployment: Deployment, store: Store, now: datetime) -> None:
        workers = LocalWorkers(deployment.root)
        self._context = JobContext(deployment, store, workers, 0, lambda: now)
        self._jobs = [job for job in deployment.jobs.values() if job.has_trials]
        self._chosen: dict[str, tuple[str | None, list[PreparedCase]] | str] = {}

    def uptake(self, trace: Trace) -> list[Uptake]:
        """The evals that will check the run. If none will, each reason why not."""
        found = [each for job in self._jobs if (each := self._by(job, trace))]
        return [each for each in found if each.checks] or found or [NO_EVAL]

    def _by(self, job: Job[Any], trace: Trace) -> Uptake | None:
        def refusal(why: str) -> Uptake:
            return Uptake(job.name, False, f"{job.name} does not take it up: {why}")

        if job.name not in self._chosen:
            self._chosen[job.name] = self._choose(job)
        if isinstance(chosen := self._chosen[job.name], str):
            return refusal(f"it cannot run here. {chosen}")
        agent, cases = chosen
        if case := _case_for(trace, cases):
            return _as_case(job, case)
        if not (seed := job.spec.seed):
            return None
        if agent and agent != trace.header.agent:
            ours = trace.header.agent or "no agent"
            return refusal(f'it seeds from the agent "{agent}", and this run is of "{ours}".')
        folder = storage.open(self._context.deployment.settings.traces.dir)
        if not folder.ids(trace.header.id):
            return refusal(f"it seeds from {folder.location}, and this run is not there.")
        arrived = trace.header.imported.at if trace.header.imported else trace.header.started
        if arrived < self._context.clock() - seed.failed_within:
            age = format_duration(seed.failed_within)
            return refusal(f"the run is older than seed.failed_within ({age}). Promote it.")
        return refusal(f"other failures fill seed.max_cases ({seed.max_cases}). Raise that.")

    def _choose(self, job: Job[Any]) -> tuple[str | None, list[PreparedCase]] | str:
        """Its agent's name and its cases, or what keeps it from running."""
        if not job.spec.seed:
            return None, [] if job.unset else listed_cases(job)
        if job.unset:
            return job.unset[0]
        try:
            if isinstance(agent := self._agent_name(job), Finding):
                return agent.message
            kept = notes.load(self._context.store, job.name)
            return job.spec.seed.agent or agent, cases_of(job, self._context, agent, kept)[0]
        except DejarunError as error:
            return str(error)

    def _agent_name(self, job: Job[Any]) -> str | Finding:
        last = self._context.store.history(job.name, limit=1, light=True)
        key = job.file, job.spec.agent, *(run.id for run in last)
        if key not in _agent_names:
            with open_trial_runner(job, self._context) as runner:
                if isinstance(name := runner.agent_name(), Finding):
                    return name
            _agent_names[key] = name
        return _agent_names[key]


def _case_for(trace: Trace, cases: list[PreparedCase]) -> PreparedCase | None:
    """The case made of this run, or else of another run that failed in the same way."""
    name = failure_name(trace)
    failures = (case for case in cases if case.copies or not case.reference)
    traces = [(case, case.trace) for case in failures if case.trace]
    same = (case for case, its in traces if its.header.id == trace.header.id)
    alike = (case for case, its in traces if its.status == "failed" and failure_name(its) == name)
    return next(same, None) or next(alike, None)


def _as_case(job: Job[Any], case: PreparedCase) -> Uptake:
    if problem := case.obstacle[1] if case.obstacle else case.unjudged:
        why = f"{problem.message}. {problem.remedy or ''}".rstrip()
        return Uptake(job.name, False, f"{job.name} takes it up, but cannot judge it: {why}")
    if case.copies is None and case.plan and not case.plan.implied:
        why = 'its own "expect" counts in place of the marks'
        return Uptake(job.name, False, f"{job.name} has it as the case {case.name}, but {why}.")
    when = "in its next run" if job.spec.schedule else "when you next run it (it has no schedule)"
    return Uptake(job.name, True, f"{job.name} checks it {when}, as the case {case.name}.")
