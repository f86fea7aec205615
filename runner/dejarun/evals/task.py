"""The functions that a worker runs for an eval: import the agent, and run a trial."""

import json
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import msgspec

from dejarun.boundary import harness
from dejarun.boundary.activate import activate
from dejarun.boundary.core import declarations
from dejarun.boundary.core.call import Decision, OpenCall
from dejarun.boundary.harness import clock_at
from dejarun.boundary.modes.trial import TrialMode
from dejarun.boundary.tape.bindings import Bindings
from dejarun.common.results import Finding, Status
from dejarun.errors import ConfigError, StaleTrace
from dejarun.evals.protocol import (
    LoadedAgent,
    SuiteCode,
    TrialReport,
    TrialTask,
)
from dejarun.evals.verdict import conclude
from dejarun.expect import Observation, ObservedCall, assess
from dejarun.expect.matching import stub_for
from dejarun.trace.events import Call, Trace
from dejarun.trace.plain import plain
from dejarun.trace.reader import parse_trace


def stubbed(stubs: list[dict[str, Any]], request: OpenCall) -> Decision | None:
    if not stubs:
        return None
    stub = stub_for(stubs, ObservedCall(request.name, plain(request.tree()), source="stub"))
    return _answer(request, stub["result"]) if stub else None


def _answer(request: OpenCall, result: Any) -> Decision:
    if request.kind != "http":
        returns = request.tool.signature.returns if request.tool else None
        return Decision("stub", stub=partial(_as_annotated, result, returns))
    is_text = isinstance(result, str)
    response = {
        "status": 200,
        "headers": {"content-type": "text/plain" if is_text else "application/json"},
        "body": result if is_text else json.dumps(result),
    }
    return Decision("stub", Call(-1, "http", request.name, request.effect, None, response))


def _as_annotated(result: Any, annotation: Any) -> Any:
    """Convert a stub's result to the tool's annotated type.

    YAML has no dataclasses or models. What does not fit the annotation is given as written.
    """
    result = deepcopy(result)
    if annotation is None:
        return result
    import pydantic

    with suppress(Exception):
        return pydantic.TypeAdapter(annotation).validate_python(result)
    with suppress(Exception):
        return msgspec.convert(result, annotation)
    return result


_origin = lru_cache(maxsize=64)(parse_trace)


def agent_name(code: SuiteCode) -> LoadedAgent:
    harness.prepare_worker()
    for reference in filter(None, [code.agent, code.setup, code.fakes, *code.checks]):
        try:
            harness.load(reference)
        except ConfigError as error:
            return LoadedAgent(reference=reference, problem=str(error))
    if code.agent is None:
        return LoadedAgent()
    if defined := getattr(harness.load(code.agent), "__dejarun_agent__", None):
        return LoadedAgent(defined.name)
    # A plain function may stand in front of the agent, as a web handler does.
    if len(declarations.agents) == 1:
        return LoadedAgent(next(iter(declarations.agents)))
    return LoadedAgent(code.agent.rpartition(":")[2].rpartition(".")[2])


def run_trial(task: TrialTask) -> TrialReport:
    harness.prepare_worker()
    try:
        return _run(task)
    except StaleTrace as error:
        return TrialReport("stale", [Finding("stale_trace", "notice", str(error))])
    except ConfigError as error:
        return TrialReport("error", [Finding("agent_not_run", "notice", str(error))])


def run_check(asked: tuple[str, Observation]) -> Status:
    """The status that one `check` function gives to an observation."""
    harness.prepare_worker()
    return assess([{"check": asked[0]}], asked[1]).status


def _run(task: TrialTask) -> TrialReport:
    if task.agent is None:
        return conclude_direct(task, _origin(task.plan.trace, task.plan.source))
    agent, setup = harness.load(task.agent), harness.load(task.setup) if task.setup else None
    plan = task.plan
    trial = TrialMode(
        _origin(plan.trace, plan.source),
        dry_run=task.dry_run,
        from_turn=plan.from_turn,
        turns=plan.turns,
        max_misses=task.max_misses or 0,
        stubs=partial(stubbed, plan.stubs),
        on_miss=task.on_miss,
        redact=task.redact,
        allow_hosted_tools=task.allow_hosted_tools,
        model=task.model,
        fallbacks=task.fallbacks,
        fakes=harness.fakes_factory(task.fallbacks),
    )
    with nullcontext() if task.real_clock else clock_at(trial.trace.header):
        log = trial.keep_own_trace()
        raised = harness.call_agent(trial, agent, setup, activate(trial, task.allow_commands))
    report = conclude(task, trial.trace, log.text(), trial.halt, trial.bindings.redactor, raised)
    report.findings += trial.notices
    return report


def conclude_direct(task: TrialTask, origin: Trace) -> TrialReport:
    """The report on a direct trial. It runs the case's checks, if it has any."""
    assert task.sent is not None
    redactor = Bindings(origin, task.redact).redactor
    return conclude(task, origin, task.sent.trace, task.sent.halt, redactor)
