"""What a suite's cases stand for, and which of them prove little. No agent is run or imported."""

from collections.abc import Iterable

from dejarun.config import Job
from dejarun.config.cases import numbered_cases
from dejarun.config.specs.evals import EvalSuite
from dejarun.evals import controls
from dejarun.evals.cases.prepare import listed_cases
from dejarun.evals.cases.seeding import failure_name
from dejarun.results import JobResult
from dejarun.trace.events import Trace


def covering_cases(
    job: Job[EvalSuite], traces: Iterable[Trace], last: JobResult | None
) -> dict[str, str]:
    """By trace id, the case that would notice each failure again. `last` names the seeded ones."""
    names = {}
    if last and job.spec.seed:
        blind = {"needs_expectation", "own_failure_passes", "stale_trace", "trace_incomplete"}
        for result in last.cases:
            if result.copies and blind.isdisjoint(finding.code for finding in result.findings):
                names[result.name] = result.name
    for case in listed_cases(job):
        if case.trace and case.plan and not case.unjudged and case.controls.own_failure != "pass":
            names[case.trace.header.id] = names[failure_name(case.trace)] = case.name
    found = ((t.header.id, names.get(t.header.id) or names.get(failure_name(t))) for t in traces)
    return {id: name for id, name in found if name}


def control_notices(job: Job[EvalSuite]) -> list[str]:
    """A line for each entry in the file that fails a control. One with a `check` is not tried."""
    lines = (
        f"{job.place('cases', index)}: {notice.message}. {notice.remedy}"
        for (index, *_), case in zip(numbered_cases(job), listed_cases(job), strict=True)
        for notice in controls.notices(case.controls)
    )
    return list(dict.fromkeys(lines))
