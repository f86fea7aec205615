"""Replay one trace against the agent's current code. This runs in a worker."""

from contextlib import nullcontext
from typing import Any

from msgspec import Struct

from dejarun.boundary import harness
from dejarun.boundary.activate import activate
from dejarun.boundary.core import declarations
from dejarun.boundary.harness import clock_at
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.replay import ReplayMode
from dejarun.boundary.modes.sealed import status_of
from dejarun.common.codes import Code
from dejarun.common.results import Finding, Status
from dejarun.errors import ConfigError, StaleTrace, TraceError
from dejarun.expect import Assessment, assess, observe, vocabulary
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Trace
from dejarun.trace.reader import parse_trace

_DENIALS = ("sandbox_denied", "process_blocked")  # an import or a setup may survive these


class ReplayTask(Struct, omit_defaults=True):
    """One case of a replay suite, as a worker needs it."""

    job: str
    case: str
    agent: str
    trace: str  # the trace's text
    source: str
    setup: str | None = None
    places: dict[str, str] = {}  # `file:line` of "agent" and "setup"
    checks: list[str] = []
    expect: list[dict[str, Any]] = []
    dry_run: bool = False
    max_misses: int | None = None
    any_prompt: bool = False
    real_clock: bool = False
    allow_commands: list[str] = []
    redact: dict[str, Any] | None = None


def replay_case(task: ReplayTask) -> Assessment:
    with placeholder_keys(strict=task.max_misses is None):
        return replay_with_own_keys(task)


def replay_with_own_keys(task: ReplayTask) -> Assessment:
    harness.prepare_worker()
    try:
        trace = parse_trace(task.trace, task.source)
    except TraceError as error:
        return _no_verdict("error", "trace_unreadable", error)
    try:
        return _replay(task, trace)
    except TraceError as error:
        return _no_verdict("inconclusive", "trace_incomplete", error)
    except StaleTrace as error:
        return _no_verdict("stale", "stale_trace", error)
    except ConfigError as error:
        return Assessment("error", Redactor(task.redact).findings([harness.why_not_run(error)]))


def load_code(task: ReplayTask) -> tuple[Any, Any]:
    """The agent and its setup. Raises ConfigError."""
    agent = harness.load(task.agent, task.places.get("agent"))
    return agent, harness.load(task.setup, task.places.get("setup")) if task.setup else None


def _replay(task: ReplayTask, trace: Trace) -> Assessment:
    # Import the agent first, on the real clock: its tools decide whether the trace is stale.
    agent, setup = load_code(task)
    run = ReplayMode(
        trace,
        max_misses=task.max_misses,
        dry_run=task.dry_run,
        any_prompt=task.any_prompt,
        judge_outcome=not task.expect,
        label=task.case,
        redact=task.redact,
    )
    with nullcontext() if task.real_clock else clock_at(trace.header):
        log = run.keep_own_trace() if task.expect else None
        harness.call_agent(run, agent, setup, activate(run, task.allow_commands))
    problem = run.verdict()
    if isinstance(problem, StaleTrace):
        raise problem
    if problem:
        effects = [each for each in run.notices if each.code in _DENIALS]
        return Assessment(status_of(run.findings), [*run.findings, *effects])
    if log is None:
        return Assessment("pass", run.notices)
    replayed = parse_trace(log.text(), task.source)
    seen, known = observe(replayed), vocabulary(declarations.argument_names(), trace, replayed)
    assessment = assess(task.expect, seen, run.bindings.redactor, known)
    assessment.findings = [*run.bindings.redactor.findings(assessment.findings), *run.notices]
    return assessment


def _no_verdict(status: Status, code: Code, reason: object) -> Assessment:
    return Assessment(status, [Finding(code, "breaking", str(reason))])
