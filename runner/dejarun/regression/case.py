"""Replay one trace against the agent's current code. This runs where the agent may run."""

from contextlib import nullcontext
from typing import Any

import msgspec
from msgspec import Struct

from dejarun.boundary.activate import activate
from dejarun.boundary.core import declarations
from dejarun.boundary.harness import invoke
from dejarun.boundary.harness.clock import clock_at
from dejarun.boundary.modes.replay import ReplayRun
from dejarun.codes import Code
from dejarun.errors import ConfigError, StaleTrace, TraceError
from dejarun.expect import assess, observe, vocabulary
from dejarun.redaction.redactor import Redactor
from dejarun.results import Finding, Status
from dejarun.trace.events import Trace
from dejarun.trace.reader import parse_trace


class Order(Struct, omit_defaults=True):
    job: str
    case: str
    agent: str
    trace: str  # its text
    source: str
    setup: str | None = None
    places: dict[str, str] = {}  # `file:line` of "agent" and "setup"
    checks: list[str] = []
    expect: list[dict[str, Any]] = []
    dry_run: bool = False
    max_misses: int | None = None
    any_prompt: bool = False
    real_clock: bool = False
    redact: dict[str, Any] | None = None


class Verdict(Struct, omit_defaults=True):
    status: Status
    findings: list[Finding]
    rubrics: list[str] = []  # left for the suite's judge
    transcript: dict[str, Any] = {}


def in_worker(payload: dict[str, Any]) -> Any:
    invoke.prepare_worker()
    return msgspec.to_builtins(replay_case(msgspec.convert(payload, Order)))


def replay_case(order: Order) -> Verdict:
    try:
        trace = parse_trace(order.trace, order.source)
    except TraceError as error:
        return _no_verdict("error", "trace_unreadable", error)
    try:
        return _replay(order, trace)
    except TraceError as error:
        return _no_verdict("inconclusive", "trace_incomplete", error)
    except StaleTrace as error:
        return _no_verdict("stale", "stale_trace", error)
    except ConfigError as error:
        return _no_verdict("error", "agent_not_run", Redactor(order.redact).text(str(error)))


def load_code(order: Order) -> tuple[Any, Any]:
    """The agent and its setup. Raises ConfigError."""
    agent = invoke.load(order.agent, order.places.get("agent"))
    return agent, invoke.load(order.setup, order.places.get("setup")) if order.setup else None


def _replay(order: Order, trace: Trace) -> Verdict:
    # Imported first, and on the real clock: its tools decide whether the trace is stale.
    agent, setup = load_code(order)
    run = ReplayRun(
        trace,
        max_misses=order.max_misses,
        dry_run=order.dry_run,
        any_prompt=order.any_prompt,
        judge_outcome=not order.expect,
        label=order.case,
        redact=order.redact,
    )
    with nullcontext() if order.real_clock else clock_at(trace.header):
        log = run.keep_own_trace() if order.expect else None
        invoke.call_agent(run, agent, setup, activate(run))
    problem = run.verdict()
    if isinstance(problem, StaleTrace):
        raise problem
    if problem:
        unsent = run.findings[0].code == "stand_in_not_sent"
        return Verdict("inconclusive" if unsent else "fail", run.findings)
    if log is None:
        return Verdict("pass", run.notices)
    replayed = parse_trace(log.text(), order.source)
    seen, known = observe(replayed), vocabulary(declarations.argument_names(), trace, replayed)
    assessment = assess(order.expect, seen, run.bindings.redactor, known)
    transcript = seen.transcript() if assessment.rubrics else {}
    findings = [*assessment.findings, *run.notices]
    return Verdict(assessment.status, findings, assessment.rubrics, transcript)


def _no_verdict(status: Status, code: Code, reason: object) -> Verdict:
    return Verdict(status, [Finding(code, "breaking", str(reason))])
