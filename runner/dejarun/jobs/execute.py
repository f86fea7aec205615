"""Hand a job to the part that runs its kind, and get a result whatever happens there."""

import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dejarun.alerts.routing import fits
from dejarun.common.codes import Code
from dejarun.common.results import KINDS, Finding, JobResult, worst
from dejarun.config import Job
from dejarun.config.deployment import trace_cases
from dejarun.config.yaml.complaints import did_you_mean
from dejarun.config.yaml.document import shown
from dejarun.errors import ConfigError, DejarunError
from dejarun.runtime.context import JobContext, Selection


def check_selection(job: Job[Any], selection: Selection) -> None:
    if selection.repeat is not None and not job.has_trials:
        raise ConfigError(f'--repeat is for evals, and "{job.name}" is a {job.kind} job.')
    if not job.is_suite:
        from dejarun.canary.cases import cases_of

        cases_of(job, selection.cases)
    elif not (job.has_trials and job.spec.seed):  # seeded cases are known only once it runs
        names = [name for name, _, _ in trace_cases(job)]
        for wanted in selection.cases:
            by_glob = job.has_trials and any(fits(name, wanted) for name in names)
            if wanted not in names and not by_glob:
                remedy = did_you_mean(wanted, names) if names else "It has none."
                raise ConfigError(f'"{job.name}" has no case "{wanted}". {remedy}')


def result_of(job: Job[Any], context: JobContext) -> JobResult:
    """Run a job and return its result, even if the job is faulty.

    It raises ConfigError only when cases were selected, since someone is then there to correct it.
    """
    if job.unset:
        return not_run(job, "variable_unset", *job.unset)
    try:
        result: JobResult = import_module(KINDS[job.kind].module).run(job, context)
    except DejarunError as error:
        if isinstance(error, ConfigError) and context.selection:
            raise
        code: Code = "job_misconfigured" if isinstance(error, ConfigError) else "job_error"
        first, _, rest = str(error).partition("\n")
        return JobResult.not_run(
            job.name, job.kind, Finding(code, "notice", first, detail=rest or None)
        )
    except Exception as error:
        return JobResult.not_run(job.name, job.kind, _crash(error))
    return result if result.cases or context.stopping.is_set() else _without_cases(job, result)


def not_run(job: Job[Any], code: Code, *messages: str) -> JobResult:
    findings = (Finding(code, "notice", message) for message in messages)
    return JobResult.not_run(job.name, job.kind, *findings)


def as_interrupted(result: JobResult) -> JobResult:
    """Mark a result as interrupted. What the run did check may have passed, but the job has not."""
    findings = result.findings
    if not any(finding.code == "interrupted" for finding in findings):
        message = "the run was told to stop, and may have left cases unchecked"
        findings = [*findings, Finding("interrupted", "notice", message)]
    return replace(result, status=worst([result.status, "inconclusive"]), findings=findings)


def _without_cases(job: Job[Any], result: JobResult) -> JobResult:
    if result.findings or result.status == "error":
        return result
    remedy = f"Add a case to {shown(job.file)}, or delete that file."
    empty = Finding(
        "empty_job", "notice", "the job has no case, so it checks nothing", remedy=remedy
    )
    return replace(result, status="inconclusive", findings=[empty])


def _crash(error: Exception) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)[-8:]
    places = (f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}" for frame in frames)
    said = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")
    return Finding("job_crashed", "notice", f"the job raised {said}", detail="\n".join(places))
