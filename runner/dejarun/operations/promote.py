"""Copy a trace into a suite, and list it there as a case."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dejarun.common.text import composed, map_strings
from dejarun.config import Deployment, Job, loading
from dejarun.config.deployment import trace_cases
from dejarun.config.document import UnsafeLayout, append_case, replace_file, shown
from dejarun.config.names import on_disk
from dejarun.errors import ConfigError, TraceError
from dejarun.evals.cases import draft_case
from dejarun.operations.traces import TraceLookup, unrecorded_warning
from dejarun.regression.case import replay_case
from dejarun.regression.suite import SuiteCase, task_for
from dejarun.trace.events import Trace
from dejarun.trace.reader import read_trace
from dejarun.workers.interface import WorkerFailure
from dejarun.workers.local import LocalWorkers

_NAME = re.compile(r"\w[\w.-]{0,99}")


@dataclass
class Promotion:
    """The result of promoting one trace: its file in the suite, and its case."""

    job: Job[Any]
    file: Path
    case: str | None = None  # None if the suite held it already
    entry: dict[str, Any] = field(default_factory=dict)  # the keys drafted for an eval's case
    warnings: list[str] = field(default_factory=list)


def promote(
    traces: TraceLookup, trace: Trace, suite: str, name: str | None, agent: str | None
) -> Promotion:
    """Copy a trace into a suite, whole or not at all.

    With `agent`, a suite that does not exist is created.
    """
    loaded, suite, name = traces.deployment, composed(suite), name and composed(name)
    with ExitStack() as undo:
        if agent and suite not in loaded.jobs:
            _start_suite(loaded, suite, agent, undo)
        job = _suite(loading.load(loaded.file), suite, agent)
        others = _traces_of(job)
        for path, other in others.items():
            if other.header.id == trace.header.id and path.parent != Path(traces.folder.location):
                return Promotion(job, path)
        entry, warnings = _draft(job, trace, others)
        file = _copy(job, trace, name, undo)
        try:
            case = _add_case(loaded, job, file, name, entry, undo)
        except UnsafeLayout as error:
            undo.pop_all()  # keep the copy, since the entry that the user must add names it
            raise ConfigError(f"Copied to {shown(file)}, but it is no case yet.\n{error}") from None
        undo.pop_all()
    return Promotion(job, file, case, entry, warnings)


def replay_warnings(deployment: Deployment, done: Sequence[Promotion]) -> Iterator[str]:
    """Replay a suite's new cases as a dry run, and yield a warning for each that does not pass."""
    job = deployment.job(done[0].job.name)
    if job.spec.agent is None:  # a direct eval runs no code
        return
    if job.unset:
        yield f"Nothing was replayed, as {job.name} uses a variable that is not set."
        return
    suite, new, notices = job.spec, {each.case for each in done}, dict[str, None]()
    sandbox, timeout = suite.confinement(), suite.timeout.total_seconds()
    with LocalWorkers(deployment.root)(concurrency=1, env=suite.env, sandbox=sandbox) as workers:
        for case in (SuiteCase(*each) for each in trace_cases(job) if each[0] in new):
            task = replace(task_for(deployment, job, case), dry_run=True, max_misses=None)
            result = workers.call(replay_case, replace(task, expect=[]), timeout)
            if isinstance(result, WorkerFailure):
                yield f"{case.name} does not replay: {result.message}"
            elif result.status != "pass":
                yield f"{case.name} does not replay: {result.findings[0].describe()}"
            else:
                notices |= dict.fromkeys(each.describe() for each in result.findings)
    yield from [*notices, *(each.describe() for each in workers.notices)]


def refuse_unfit(trace: Trace, job: Job[Any] | None) -> None:
    is_direct = job is not None and job.is_suite and job.spec.agent is None
    if trace.problem:
        raise TraceError(
            f"{trace.source}: the trace is incomplete ({trace.problem}), so it cannot be a case. "
            "Record the run again."
        )
    if trace.header.imported and not is_direct:
        raise TraceError(
            f"{trace.source}: an imported trace cannot be replayed, as no agent's code was "
            'recorded. Promote it to an eval that has no "agent".'
        )
    if trace.input is None and not is_direct:
        raise TraceError(
            f"{trace.source}: the trace holds no input to call an agent with. "
            "Put @dejarun.agent on the entry point and record the run again."
        )


def _plain_name(option: str, name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ConfigError(f'{option} "{name}" names a file. Use letters, digits, "-" and "_".')
    return name


def _start_suite(loaded: Deployment, name: str, agent: str, undo: ExitStack) -> None:
    file = loaded.settings.suites / f"{_plain_name('--suite', name)}.yaml"
    written = agent if re.fullmatch(r"[\w.]+:[\w.]+", agent) else json.dumps(agent)
    dry_run = "dry_run: true # a recorded write gets its recorded result; no write ever runs"
    _create(file, f"kind: replay\nagent: {written}\n{dry_run}\n".encode(), 0o666, undo)


def _suite(loaded: Deployment, name: str, agent: str | None) -> Job[Any]:
    try:
        job = loaded.job(name)
    except ConfigError as error:
        raise ConfigError(f"{error}\nTo start a replay suite, add --agent MODULE:NAME.") from None
    if not job.is_suite:
        raise ConfigError(f'"{name}" is a canary. Name a replay suite or an eval.')
    if agent not in (None, job.spec.agent):
        raise ConfigError(f'"{name}" exists, and not for {agent}. Leave out --agent.')
    return job


def _traces_of(job: Job[Any]) -> dict[Path, Trace]:
    found = {}
    for _, path, _ in trace_cases(job):
        with suppress(TraceError):
            found[path] = read_trace(path)
    return found


def _draft(
    job: Job[Any], trace: Trace, others: dict[Path, Trace]
) -> tuple[dict[str, Any], list[str]]:
    entry, warnings = draft_case(trace, job.spec) if job.has_trials else ({}, [])
    if not job.has_trials and trace.status == "failed":
        warnings.append(
            "This run failed, and a replay passes as long as it fails in the same way. "
            'Give the case "expect", or, if the model was at fault, promote it to an eval.'
        )
    warnings += filter(None, [unrecorded_warning(trace)])
    if job.spec.agent and not job.spec.dry_run and trace.writes():
        warnings.append(f'The run made a write, so {job.name} needs "dry_run: true" to answer it.')
    if others and all(each.header.agent != trace.header.agent for each in others.values()):
        warnings.append(f'No other case of {job.name} is of the agent "{trace.header.agent}".')
    for path, other in others.items():
        if other.header.id == trace.header.id:
            warnings.append(f"The suite still names {shown(path)}. Take that entry out.")
    return json.loads(json.dumps(entry)), warnings


def _copy(job: Job[Any], trace: Trace, name: str | None, undo: ExitStack) -> Path:
    stem = _plain_name("--name", name) if name else re.sub(r"\W", "_", trace.header.id)[:64]
    file = on_disk(job.file.parent, f"{job.name}/{stem.removesuffix('.jsonl') or 'trace'}.jsonl")
    if not (file.is_file() and file.read_bytes() == trace.data):
        _create(file, trace.data, 0o600, undo)
    return file


def _create(file: Path, data: bytes, mode: int, undo: ExitStack) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode, exist_ok=False)
        undo.callback(file.unlink)
        file.write_bytes(data)
    except OSError as error:
        remedy = "Give another --name." if file.exists() else "Check its folder."
        raise ConfigError(f"{shown(file)} cannot be created ({error.strerror}). {remedy}") from None


def _add_case(
    loaded: Deployment,
    job: Job[Any],
    file: Path,
    name: str | None,
    entry: dict[str, Any],
    undo: ExitStack,
) -> str:
    """Add the file to the suite's cases, unless a glob covers it, and return the case's name."""

    def names(job: Job[Any]) -> list[str]:
        return [case for case, path, _ in trace_cases(job) if path == file]

    if name and name in (case for case, _, _ in trace_cases(job)):
        raise ConfigError(f'{job.name} already has a case "{name}". Give another --name.')
    if entry or not names(job):
        before = job.file.read_bytes()
        where = {"trace": file.relative_to(job.file.parent).as_posix()}
        append_case(job.file, _literal(({"name": name} if name else {}) | where | entry))
        undo.callback(replace_file, job.file, before)
        job = loading.load(loaded.file).job(job.name)
    return names(job)[-1]


def _literal(value: Any) -> Any:
    """Escape `${`. Text from a trace must not be read as a variable, which could name a secret."""
    return map_strings(value, lambda text: text.replace("${", "$${"))
