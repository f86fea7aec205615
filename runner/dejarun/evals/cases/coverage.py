"""What a suite's cases stand for, and which of them prove little. No agent is run or imported."""

from dejarun.config import Job
from dejarun.config.cases import numbered_cases
from dejarun.config.specs.evals import EvalSuite
from dejarun.evals import controls
from dejarun.evals.cases.prepare import listed_cases
from dejarun.evals.cases.seeding import failure_name
from dejarun.results import JobResult


def covering_cases(job: Job[EvalSuite], last: JobResult | None) -> dict[str, str]:
    """The case that would notice each failure again, by its trace's id and its `failure_name`.

    `last` names the seeded cases.
    """
    names = {}
    if last and job.spec.seed:
        blind = {"needs_expectation", "own_failure_passes", "stale_trace", "trace_incomplete"}
        for result in last.cases:
            if result.copies and blind.isdisjoint(finding.code for finding in result.findings):
                names[result.name] = result.name
    for case in listed_cases(job):
        if case.trace and case.plan and not case.unjudged and case.controls.own_failure != "pass":
            names[case.trace.header.id] = names[failure_name(case.trace)] = case.name
    return names


def control_notices(job: Job[EvalSuite]) -> list[str]:
    """A line for each entry in the file that fails a control. One with a `check` is not tried."""
    lines = (
        f"{job.place('cases', index)}: {notice.message}. {notice.remedy}"
        for (index, *_), case in zip(numbered_cases(job), listed_cases(job), strict=True)
        for notice in controls.notices(case.controls)
    )
    return list(dict.fromkeys(lines))
