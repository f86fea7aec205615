"""Check the parts of a deployment beyond its YAML: its code, traces and baselines."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dejarun.boundary.guard.policy import Sandbox
from dejarun.canary.validate import review
from dejarun.common.spec import Keys
from dejarun.config import Deployment, Job
from dejarun.config.deployment import numbered_cases, require_trace
from dejarun.config.document import shown
from dejarun.errors import BucketError, TraceError
from dejarun.evals.cases import control_notices
from dejarun.trace import storage
from dejarun.trace.reader import read_trace
from dejarun.trace.storage.folder import is_url
from dejarun.workers.child import import_problem
from dejarun.workers.interface import WorkerFailure
from dejarun.workers.local import LocalWorkers

_IMPORT_SECONDS = 120


@dataclass
class Faults:
    """Problems, which stop a job from running, and warnings, which do not."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def examine(deployment: Deployment) -> Faults:
    faults = Faults()
    for job in deployment.jobs.values():
        (_check_traces if job.is_suite else _check_canary)(deployment, job, faults)
        if job.has_trials and not job.unset:
            faults.warnings += control_notices(job)
        if job.awaits_a_variable("env"):
            faults.warnings.append(
                f'{job.place("env")}: the code of "{job.name}" was not imported, as "env" uses an '
                "unset variable. Set it, and check again."
            )
        if not job.spec.cases and not getattr(job.spec, "seed", None):
            faults.warnings.append(
                f'{job.place("cases")}: "{job.name}" has no cases, so it cannot pass. Add one.'
            )
    _check_imports(deployment, faults)
    if is_url(deployment.settings.traces.dir):
        _check_store(deployment.settings.traces.dir, faults)
    return faults


def _check_store(url: str, faults: Faults) -> None:
    from dejarun.trace.storage.bucket import NoDriver

    try:
        storage.open(url).check()
    except NoDriver as error:
        faults.problems.append(str(error))
    except BucketError as error:  # only a warning: `check` often runs with no access to it
        faults.warnings.append(str(error))


def _check_canary(deployment: Deployment, job: Job[Any], faults: Faults) -> None:
    found = review(deployment, job)
    faults.problems += found.problems
    faults.warnings += found.warnings


def _check_traces(deployment: Deployment, job: Job[Any], faults: Faults) -> None:
    production = Path(os.path.realpath(deployment.settings.traces.dir))
    pruned: set[int] = set()
    for index, _, path in numbered_cases(job):
        keys = ("cases", index, "trace")
        if job.awaits_a_variable(*keys):
            continue
        try:
            require_trace(job, job.spec.cases[index], path)
        except TraceError as error:
            faults.problems.append(str(error))
            continue
        if problem := _trace_problem(path):
            faults.problems.append(f"{job.place(*keys)}: {problem}")
        elif Path(os.path.realpath(path)).is_relative_to(production) and index not in pruned:
            pruned.add(index)
            faults.warnings.append(
                f"{job.place(*keys)}: {shown(path)} is among the production traces, which "
                f"retention deletes. Keep a copy: dejarun promote TRACE --suite {job.name}"
            )


def _trace_problem(path: Path) -> str | None:
    try:
        trace = read_trace(shown(path))
    except TraceError as error:
        return str(error)
    if trace.problem:
        return f"{shown(path)} is not whole ({trace.problem}). Record it again, or remove it."
    return None


def _references(job: Job[Any]) -> Iterator[tuple[Keys, str | None]]:
    for key in ("agent", "setup", "fakes"):
        yield (key,), getattr(job.spec, key, None)
    for index, case in enumerate(job.spec.cases):
        for key in ("tool", "setup"):
            yield ("cases", index, key), getattr(case, key, None)
        for number, expectation in enumerate(getattr(case, "expect", ())):
            yield ("cases", index, "expect", number, "check"), expectation.check


def _check_imports(deployment: Deployment, faults: Faults) -> None:
    """Check that each job's code can be imported.

    Jobs with the same variables and sandbox share a worker: an SDK takes seconds to import.
    """
    wanted: dict[tuple[Any, Sandbox], dict[str, list[tuple[str, bool]]]] = {}
    for job in deployment.jobs.values():
        if job.awaits_a_variable("env"):
            continue  # the import may need it
        env = tuple(sorted(getattr(job.spec, "env", {}).items()))
        places = wanted.setdefault((env, job.spec.confinement() if job.is_suite else Sandbox()), {})
        for keys, reference in _references(job):
            if reference and not job.awaits_a_variable(*keys):
                subject = f'{job.place(*keys)}: {keys[-1]} "{job.written(*keys)}"'
                places.setdefault(reference, []).append((subject, job.is_suite))
    for (env, sandbox), places in wanted.items():
        with LocalWorkers(deployment.root)(
            concurrency=1, env=dict(env), sandbox=sandbox
        ) as workers:
            for reference, subjects in places.items():
                why = workers.call(import_problem, reference, _IMPORT_SECONDS)
                if isinstance(why, WorkerFailure) and why.kind == "no_sandbox":
                    why = sandbox.missing(why.message).describe()
                elif isinstance(why, WorkerFailure):
                    why = (
                        f'{why.message}. Move what runs at import under: if __name__ == "__main__"'
                    )
                for subject, is_suite in subjects if why else ():
                    if is_suite or not str(why).startswith("the sandbox denied"):
                        faults.problems.append(f"{subject} cannot be imported: {why}")
                    else:  # a canary's own tools run without the sandbox
                        faults.warnings.append(
                            f"{subject} was not checked, as importing it has an effect. "
                            "Run the canary to try it."
                        )
