"""Which evals will take up a failed run, or why none will."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from dejarun.config import Deployment, Job
from dejarun.context import JobContext
from dejarun.durations import format_duration
from dejarun.errors import DejarunError
from dejarun.evals import notes
from dejarun.evals.cases.prepare import PreparedCase, listed_cases, seeded_case
from dejarun.evals.cases.seeding import failure_name
from dejarun.evals.suite import cases_of
from dejarun.evals.trials import open_trial_runner
from dejarun.results import Finding, JobResult
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Trace
from dejarun.workers.local.pool import LocalWorkers

# An eval's agent, if it is known, and its cases; or why it cannot run.
_Choice = tuple[str | None, list[PreparedCase]] | str


class Uptake(Struct):
    """Whether one eval will check a failed run, and if not, why."""

    job: str | None  # None where no eval could
    checks: bool
    message: str


NO_EVAL = Uptake(None, False, 'No eval takes it up. Add "seed: {}" to an eval of this agent.')


class Evals:
    """Says what a deployment's evals will do with failed runs.

    With `rehearse` it chooses their cases as a run would, which imports each agent and reads every
    trace. Without it, as on a page, it goes by their last runs and says what it cannot know.
    """

    def __init__(
        self, deployment: Deployment, store: Store, now: datetime, *, rehearse: bool
    ) -> None:
        workers = LocalWorkers(deployment.root)
        self._context = JobContext(deployment, store, workers, 0, lambda: now)
        self._store, self._jobs = store, [j for j in deployment.jobs.values() if j.has_trials]
        self._rehearsed: dict[str, _Choice] | None = {} if rehearse else None

    def uptake(self, trace: Trace) -> list[Uptake]:
        """The evals that will check the run. If none will, each reason why not."""
        found = [each for job in self._jobs if (each := self._by(job, trace))]
        return [each for each in found if each.checks] or found or [NO_EVAL]

    def _by(self, job: Job[Any], trace: Trace) -> Uptake | None:
        def refusal(why: str) -> Uptake:
            return Uptake(job.name, False, f"{job.name} does not take it up: {why}")

        if isinstance(chosen := self._choice(job, trace), str):
            return refusal(chosen) if job.spec.seed else None
        agent, cases = chosen
        if case := _case_for(trace, cases):
            return _as_case(job, case)
        if not (seed := job.spec.seed):
            return None
        if (agent := seed.agent or agent) and agent != trace.header.agent:
            ours = trace.header.agent or "no agent"
            return refusal(f'it seeds from the agent "{agent}", and this run is of "{ours}".')
        folder = storage.open(self._context.deployment.settings.traces.dir)
        if not (location := next(iter(folder.ids(trace.header.id)), None)):
            return refusal(f"it seeds from {folder.location}, and this run is not there.")
        pinned = notes.load(self._store, job.name).seeds
        conditions = [f'its agent is "{trace.header.agent}"'] * (agent is None)
        is_guess = self._rehearsed is None
        if is_guess and (trace.header.id in pinned or failure_name(trace) in self._seeded(job)):
            return _as_case(job, seeded_case(job, trace, location))
        arrived = trace.header.imported.at if trace.header.imported else trace.header.started
        if arrived < self._context.clock() - seed.failed_within:
            age = format_duration(seed.failed_within)
            return refusal(f"the run is older than seed.failed_within ({age}). Promote it.")
        if is_guess and len(pinned) < seed.max_cases:
            conditions.append(f"other new failures leave room in seed.max_cases ({seed.max_cases})")
            return _as_case(job, seeded_case(job, trace, location), " and ".join(conditions))
        return refusal(f"other failures fill seed.max_cases ({seed.max_cases}). Raise that.")

    def _choice(self, job: Job[Any], trace: Trace) -> _Choice:
        if job.unset:
            return f"it cannot run here. {job.unset[0]}"
        if self._rehearsed is not None:
            if job.name not in self._rehearsed:
                self._rehearsed[job.name] = self._rehearse(job)
            return self._rehearsed[job.name]
        last = self._last(job)
        if job.spec.seed and last and last.status == "error" and last.findings and not last.cases:
            return f"its last run could not start. {last.findings[0].message}"
        cases = listed_cases(job, lambda its: _is_alike(its, trace))
        return notes.agent_name(self._store, job), cases

    def _rehearse(self, job: Job[Any]) -> _Choice:
        if not job.spec.seed:
            return None, listed_cases(job)
        try:
            with open_trial_runner(job, self._context) as runner:
                if isinstance(agent := runner.agent_name(), Finding):
                    return f"it cannot run here. {agent.message}"
            kept = notes.load(self._store, job.name)
            return agent, cases_of(job, self._context, agent, kept)[0]
        except DejarunError as error:
            return f"it cannot run here. {error}"

    def _last(self, job: Job[Any]) -> JobResult | None:
        runs = self._store.history(job.name, limit=1, finished=True)
        return runs[0].result if runs else None

    def _seeded(self, job: Job[Any]) -> list[str]:
        last = self._last(job)
        return [case.name for case in last.cases if case.copies] if last else []


def _is_alike(one: Trace, failed: Trace) -> bool:
    if one.header.id == failed.header.id:
        return True
    return one.status == "failed" and failure_name(one) == failure_name(failed)


def _case_for(trace: Trace, cases: list[PreparedCase]) -> PreparedCase | None:
    """The case made of this run, or else of another run that failed in the same way."""
    failures = (case for case in cases if case.copies or not case.reference)
    traces = [(case, case.trace) for case in failures if case.trace]
    same = (case for case, its in traces if its.header.id == trace.header.id)
    alike = (case for case, its in traces if _is_alike(its, trace))
    return next(same, None) or next(alike, None)


def _as_case(job: Job[Any], case: PreparedCase, condition: str = "") -> Uptake:
    if problem := case.obstacle[1] if case.obstacle else case.unjudged:
        why = f"{problem.message}. {problem.remedy or ''}".rstrip()
        return Uptake(job.name, False, f"{job.name} takes it up, but cannot judge it: {why}")
    if case.copies is None and case.plan and not case.plan.implied:
        why = 'its own "expect" counts in place of the marks'
        return Uptake(job.name, False, f"{job.name} has it as the case {case.name}, but {why}.")
    when = "in its next run" if job.spec.schedule else "when you next run it (it has no schedule)"
    how = f"as the case {case.name}" + f", if {condition}" * bool(condition)
    return Uptake(job.name, True, f"{job.name} checks it {when}, {how}.")
